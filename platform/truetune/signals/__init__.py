"""Any log line or value into an event. `interpreter.py` is the way in."""
