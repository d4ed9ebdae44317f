"""The commands that take a run or its logs."""
