"""The training loop and what it computes. Needs neither Ray nor MLflow."""
