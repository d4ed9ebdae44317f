"""Why a finished run's model is wrong: which targets are suspect, and which rows taught an answer."""
