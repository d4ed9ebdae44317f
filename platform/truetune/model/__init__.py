"""The model: loading it with LoRA, its forward passes, the parity check that compares them, and the sampler."""
