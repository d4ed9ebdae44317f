"""Parses log lines and Python values into named numbers."""
