"""The example notebook, in a real kernel. A tiny model stands in for SmolLM2."""

import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests import tiny
from tests.commands import HUNG, ROOT
from tests.finished import mlflow_runs, read_json
from truetune.preflight.starter import TEXT_MODEL


@pytest.mark.slow
def test_it_trains_and_logs_a_run():
    shutil.copytree(ROOT / "jobs" / "demo", "jobs/demo")
    tiny.save_model(Path("examples", TEXT_MODEL))
    notebook = nbformat.read(ROOT / "examples" / "session.ipynb", as_version=4)
    NotebookClient(notebook, timeout=HUNG, resources={"metadata": {"path": "examples"}}).execute()
    summary = read_json(Path("examples/runs/notebook/summary.json"))
    assert summary["total_steps"] == 20 and summary["final_val"]["loss"] < summary["initial_val"]["loss"]
    assert [run.info.status for run in mlflow_runs(Path("examples/runs/notebook"))] == ["FINISHED"]
