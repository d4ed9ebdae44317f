"""Turns training logs and Python values ("signals") into structured events. Start at `interpreter.py`."""
