"""The commands that take a job file, and what they print."""
