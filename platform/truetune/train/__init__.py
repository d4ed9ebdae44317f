"""The trainer, the loop, the optimizer and the state that a checkpoint holds. Nothing here knows Ray."""
