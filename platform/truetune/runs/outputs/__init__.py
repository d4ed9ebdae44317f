"""Writes a run's adapter, model and GGUF file."""
