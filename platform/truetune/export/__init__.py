"""Writes adapters and models, in the files that PEFT and transformers load."""
