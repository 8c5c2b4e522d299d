"""A short function for each command: its config -> the public objects -> `fit()`."""
