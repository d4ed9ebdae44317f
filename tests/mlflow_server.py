"""A real `mlflow server` on loopback, which a test can freeze."""

import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest

from tests.commands import free_port, wait_for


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

    def answers(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/api/2.0/mlflow/experiments/get?experiment_id=0"):
            return True


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    options = [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1", *options],
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    server = Server(f"http://127.0.0.1:{port}", process.pid)
    try:
        wait_for(lambda: server.answers() or process.poll() is not None, "MLflow's server")
        assert process.poll() is None, (folder / "server.log").read_text()
        yield server
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
