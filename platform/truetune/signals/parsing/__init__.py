"""Takes log lines and values apart into named numbers."""
