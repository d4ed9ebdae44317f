"""A run's figures, the verdict on them, and the model card."""
