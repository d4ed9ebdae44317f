"""The checks and estimates before a run, which `train` and `check` share."""
