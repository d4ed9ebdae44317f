"""A run with no Ray in it. Ray's workers, tests and users all drive it. Start with `worker.py`."""
