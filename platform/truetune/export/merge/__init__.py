"""LoRA adapters into a base model's weights, a block of rows at a time. `merging.py` tells the story."""
