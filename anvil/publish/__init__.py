"""Side effects on GitHub: reading the history, posting reviews, pushing and withdrawing approval."""
