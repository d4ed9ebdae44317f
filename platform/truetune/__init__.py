"""Fine-tune language models on Ray, with the same bytes on any number of workers."""

__version__ = "0.1.0"
