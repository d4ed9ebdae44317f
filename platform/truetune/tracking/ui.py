"""Serves MLflow's UI on the local SQLite store, for `truetune ui`."""

import os
import sys
from typing import NoReturn

from truetune.errors import InputError
from truetune.tracking.moved_store import follow_move
from truetune.tracking.store import LOCAL_STORE, database_of, resolve_uri


def serve_ui(port: int) -> NoReturn:
    """Replaces this process with MLflow's server."""
    uri = resolve_uri(None)
    if not database_of(uri):
        uri = resolve_uri(LOCAL_STORE)
    database = database_of(uri)
    if not (database and database.is_file()):
        raise InputError(f"{database}: no such store. Run this in the directory where you ran `truetune train`.")
    follow_move(database)
    address = f"http://127.0.0.1:{port}/#/experiments?workflowType=machine_learning"  # not its view for agents
    print(f"MLflow is starting at {address} (Ctrl-C ends it).", flush=True)
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, "-P", "-m", "mlflow", "server", *options], quiet | dict(os.environ))
