"""Generators of the manual's tables and of fixtures, and long trials that no test runs."""
