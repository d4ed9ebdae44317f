"""A model's weights: loading them, adding LoRA, holding them in 4 bits, and rounding them for saving."""
