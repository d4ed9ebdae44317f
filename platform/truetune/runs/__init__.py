"""A run's checks, its folder and its records."""
