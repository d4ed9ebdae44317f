"""Sums over workers that don't depend on their number, and sharding."""
