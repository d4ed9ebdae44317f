"""The job file: its schema, overrides and pins."""
