"""One table of operations, in three versions: torch's (the reference), C for CPUs, and CUDA's."""
