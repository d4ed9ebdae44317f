"""Speed and memory beside other trainers. `make bench` runs the main ones."""
