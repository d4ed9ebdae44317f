"""Loading a model with LoRA, its forward passes, the parity check between them, and the sampler."""
