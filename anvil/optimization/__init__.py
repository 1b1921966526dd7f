"""The search over prompts and rules, and the held-out guard."""
