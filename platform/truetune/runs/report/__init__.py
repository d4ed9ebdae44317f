"""A run's report: one page on what its model gets wrong, and on the rows that may be to blame."""
