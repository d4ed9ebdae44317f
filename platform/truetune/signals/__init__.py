"""Log lines into events."""
