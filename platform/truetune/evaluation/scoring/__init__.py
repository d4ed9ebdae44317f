"""Scores answers: with built-in metrics, the user's own functions and judges. None runs in the caller's process."""
