"""Commands, progress and error messages."""
