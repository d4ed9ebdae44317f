"""The forward passes, and the parity check that chooses among them. `contract.py` defines their interface."""
