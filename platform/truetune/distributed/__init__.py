"""Training on several workers: a gradient sum that is the same for any number of them, and sharded weights."""
