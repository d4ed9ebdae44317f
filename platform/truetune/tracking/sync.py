"""Brings MLflow up to date from a run folder, once or while the run goes on."""

import os
import threading

from truetune.errors import TruetuneError, first_line
from truetune.runs.folder import RunFolder, read_json, write_json
from truetune.runs.record import read_record
from truetune.signals.log_files import LogReader
from truetune.tracking.logged_model import log_model
from truetune.tracking.mlflow_run import MlflowRun
from truetune.tracking.store import resolve_uri, without_credentials

SEND_EVERY_S = 3.0
PATIENCE_S = 25.0  # how long the end of a run waits for a store that doesn't answer


class Tracker:
    """Does all its talking to MLflow on a thread of its own, which nothing but `finish` waits for."""

    def __init__(self, folder: RunFolder, uri: str) -> None:
        self._folder, self._uri = folder, uri
        self._run: MlflowRun | None = None
        self._reader = LogReader()
        self._ending, self._answered = threading.Event(), threading.Event()
        self._problem: str | None = f"no answer within {PATIENCE_S:.0f} s"
        self._thread = threading.Thread(target=self._work, name="tracker", daemon=True)

    def start(self) -> None:
        """Sends metrics as the workers log them, until `finish`."""
        self._thread.start()

    def finish(self) -> str | None:
        """Sends the rest and ends the MLflow run. Returns what went wrong, if anything did."""
        self._ending.set()
        if self._thread.ident is None:
            self.start()
        # Once the store has answered, an upload may take as long as it needs: its requests time out singly.
        if self._answered.wait(PATIENCE_S):
            self._thread.join()
        return self._problem and self._problem.replace(self._uri, without_credentials(self._uri))

    def _work(self) -> None:
        while not self._ending.is_set():
            try:
                self._send_metrics(final=False)
            except Exception:  # whatever the store does, training goes on, and the next round starts afresh
                self._run = None
            self._ending.wait(SEND_EVERY_S)
        try:
            self._connect()
            self._answered.set()
            self._publish(self._send_metrics(final=True))
            self._problem = None
        except Exception as error:
            self._problem = first_line(error)
        finally:
            self._answered.set()

    def _connect(self) -> MlflowRun:
        if self._run is None:
            self._run, self._reader = MlflowRun(self._folder, self._uri), LogReader()
            if not self._ending.is_set():
                self._run.set_status("RUNNING")
        return self._run

    def _send_metrics(self, final: bool) -> MlflowRun:
        run = self._connect()
        run.send_metrics(self._reader.new_events(self._folder.log_files(), final))
        return run

    def _publish(self, run: MlflowRun) -> None:
        folder = self._folder
        if folder.summary.exists():
            summary = read_json(folder.summary)
            if summary["mlflow_run_id"] != run.id:
                write_json(folder.summary, summary | {"mlflow_run_id": run.id})
            log_model(run, summary["total_steps"])
            status = "FINISHED"
        elif folder.failure.exists() and read_json(folder.failure)["status"] == "FAILED":
            status = "FAILED"
        else:
            status = "KILLED"
        run.send_files()
        run.set_status(status)


def sync_run(folder: RunFolder, uri: str | None) -> str:
    """Syncs a run that no command is working on, by default to the store it recorded. Returns the store."""
    recorded = read_record(folder)["job"]["mlflow"]["tracking_uri"]
    # The record holds no credentials, but the environment's URI for the same store may.
    ambient = os.environ.get("MLFLOW_TRACKING_URI", "")
    uri = resolve_uri(uri or (ambient if without_credentials(ambient) == recorded else recorded))
    with folder.lock():
        problem = Tracker(folder, uri).finish()
    if problem:
        raise TruetuneError(
            f"MLflow at {without_credentials(uri)} is not up to date ({problem}). "
            "Try again when it answers, or name another store with --mlflow."
        )
    return without_credentials(uri)
