"""The metric `judge`: a model, at a server or on this machine, scores each answer by the user's rubric."""
