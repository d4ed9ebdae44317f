"""The objectives, one to a file. `objective.py` has their contract."""
