"""The forward passes, and the check that chooses among them. `contract.py` says what each must do."""
