"""Sends runs, metrics and models to MLflow."""
