"""Downloads the demo's base model, so that the demo, the tests and the benchmark need no network."""

from pathlib import Path

from truetune.job.base_model import fetch_weights, find_model
from truetune.job.file import load_job

if __name__ == "__main__":
    pinned = load_job(Path("jobs/demo.yaml")).model
    fetch_weights(find_model(pinned))
    find_model(pinned.model_copy(update={"revision": None}))  # lets a job that names no revision run offline too
