"""Events and artifacts into MLflow."""
