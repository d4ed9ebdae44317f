"""A real `mlflow server`, which a test can freeze."""

import os
import signal
import sys
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.commands import free_port
from tests.daemons import daemon


@dataclass
class Server:
    uri: str
    group: int

    @contextmanager
    def hanging(self):
        """It accepts connections and answers none. Afterwards it acts on all that it was sent."""
        os.killpg(self.group, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.group, signal.SIGCONT)


@contextmanager
def mlflow_server(folder, host="127.0.0.1"):
    uri = f"http://{host}:{(port := free_port())}"
    options = [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]

    def answers():
        with urllib.request.urlopen(f"{uri}/api/2.0/mlflow/experiments/get?experiment_id=0"):
            return True

    with daemon(
        [sys.executable, "-m", "mlflow", "server", f"--host={host}", f"--port={port}", "--workers=1", *options],
        folder / "mlflow.log",
        answers,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
    ) as process:
        yield Server(uri, process.pid)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("server")) as server:
        yield server
