"""Reading git, GitHub and files."""
