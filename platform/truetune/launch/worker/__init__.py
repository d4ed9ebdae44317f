"""What each of Ray Train's workers runs. `main.py` is the way in."""
