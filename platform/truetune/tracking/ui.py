"""Serves MLflow's UI on the local SQLite store, for `truetune ui`."""

import json
import os
import re
import sys
from typing import NoReturn

from truetune.errors import InputError
from truetune.tracking.store import LOCAL_STORE, database_of, open_client, resolve_uri

VIEW = "truetune"
WORKFLOW = "workflowType=machine_learning"  # not its view for agents
NEWEST = 50  # runs, whose metrics get a column


def first_view(uri: str) -> str:
    """Returns the page of the runs in the newest run's experiment, with columns for their task metrics and losses.

    The columns are a view that is saved in the experiment, as the UI's own Share button saves one.
    """
    client = open_client(uri)
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()], max_results=NEWEST)
    if not runs:
        return f"experiments?{WORKFLOW}"
    experiment = runs[0].info.experiment_id
    shown = [run for run in runs if run.info.experiment_id == experiment]
    wanted = [f"val_{name}" for run in shown for name in _task_metrics(run.data.params)] + ["val_loss", "loss"]
    metrics = [name for name in dict.fromkeys(wanted) if any(name in run.data.metrics for run in shown)]
    columns = [*(f"metrics.`{name}`" for name in metrics), "params.`model.name`", "params.`train.learning_rate`"]
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{VIEW}", json.dumps({"selectedColumns": columns}))
    return f"experiments/{experiment}/runs?{WORKFLOW}&viewStateShareKey={VIEW}"


def _task_metrics(params: dict[str, str]) -> list[str]:
    """Returns what may be the names of a run's task metrics: the words of `eval.metrics`, and each method's own."""
    return [*re.findall(r"\w+", params.get("eval.metrics", "")), "macro_f1", "reward", "reward_accuracy"]


def serve_ui(port: int) -> NoReturn:
    """Replaces this process with MLflow's server."""
    uri = resolve_uri(None)
    if not database_of(uri):
        uri = resolve_uri(LOCAL_STORE)
    database = database_of(uri)
    if not (database and database.is_file()):
        raise InputError(f"{database}: no such store. Run this in the directory where you ran `truetune train`.")
    address = f"http://127.0.0.1:{port}/#/{first_view(uri)}"
    print(f"MLflow is starting at {address} (Ctrl-C ends it).", flush=True)
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, "-P", "-m", "mlflow", "server", *options], quiet | dict(os.environ))
