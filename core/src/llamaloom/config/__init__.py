"""The options that Python, flags and files share, and where their defaults come from."""
