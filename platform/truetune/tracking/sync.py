"""Brings MLflow up to date from a run folder, once or while the run goes on."""

import os
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from truetune.errors import InputError
from truetune.job.grid import TRIALS
from truetune.runs.failure import is_failure
from truetune.runs.folder import RunFolder, read_json, write_json
from truetune.runs.outputs.files import restore_model
from truetune.runs.record import read_record
from truetune.runs.results.figures import read_figures
from truetune.runs.results.summary import read_summary
from truetune.signals.log_files import LogReader
from truetune.storage.uris import HIDDEN, without_credentials
from truetune.tracking import store
from truetune.tracking.figures import send_figures
from truetune.tracking.logged_model import NotRegistered, log_run_model
from truetune.tracking.mlflow_run import MlflowRun

SEND_EVERY_S = 10.0  # a batch costs about the same processor time whatever its size
TRY_EVERY_S = 3.0  # until the workers have started, and while the store fails
FINAL_WAIT_S = 25.0  # how long the end of a run waits for a store that doesn't answer
SYNC_TIMEOUT_S = 600  # a server can be silent for minutes while it stores a large model


@contextmanager
def tracked(folder: RunFolder, uri: str, warn: Callable[[str], None]) -> Iterator[None]:
    """Sends metrics to MLflow during the block, and the rest after it. A failing store only causes a warning."""
    command = f"truetune sync {shlex.quote(str(folder.path))}"
    tracker = _Tracker(folder, uri, warn)
    try:
        yield
    except Exception as error:
        tracker.failed = is_failure(error)  # on a full disk, failure.json can't say so
        raise
    finally:
        if problem := tracker.finish():
            warn(f"MLflow is not up to date ({problem}). Nothing is lost: run `{command}`.")


def sync_run(folder: RunFolder, uri: str | None) -> str:
    """Syncs a run that no command is working on, by default to the store it recorded. Returns the store's URI."""
    settings = read_record(folder).job.mlflow
    uri = store.resolve_uri(uri, "--mlflow") if uri else recorded_store(folder)
    advice = "Try again when it answers, or name another store with --mlflow."
    with folder.lock(), store.reporting_outage(uri, advice):
        if folder.summary.exists():
            restore_model(folder)

        def publish() -> None:
            store.connect(uri, settings.experiment)
            with store.request_timeout(SYNC_TIMEOUT_S):
                _publish(MlflowRun(folder, uri), LogReader())

        store.retrying(publish)
    return without_credentials(uri)


def recorded_store(folder: RunFolder) -> str:
    """Returns the URI of the store that a run recorded, with credentials only if the environment's URI has them."""
    return store.resolve_uri(_as_reached_from_here(folder, str(read_record(folder).job.mlflow.tracking_uri)))


def _as_reached_from_here(folder: RunFolder, recorded: str) -> str:
    recorded, ambient = without_credentials(recorded), os.environ.get("MLFLOW_TRACKING_URI", "")
    if recorded.endswith(f"://{HIDDEN}"):
        if ambient.startswith(recorded.removesuffix(HIDDEN)):
            return ambient
        raise InputError(
            f"{folder.record}: lacks the store's address, which couldn't be told from its password. "
            "Name the store with --mlflow, or in MLFLOW_TRACKING_URI."
        )
    if without_credentials(ambient).rstrip("/") == recorded.rstrip("/"):
        return ambient
    is_trial = folder.path.parent.name == TRIALS
    beside = (folder.path.parent.parent.parent if is_trial else folder.path.parent) / "mlflow.db"
    if (database := store.database_of(recorded)) and not database.exists() and beside.is_local and beside.is_file():
        return store.uri_of(Path(str(beside)))  # the project has moved
    return recorded


class _Tracker:
    """Syncs a live run to MLflow on a background thread, which starts at once and only `finish` waits for."""

    def __init__(self, folder: RunFolder, uri: str, warn: Callable[[str], None]) -> None:
        self._folder, self._uri, self._warn = folder, uri, warn
        self._experiment = read_record(folder).job.mlflow.experiment
        self.failed = False
        self._run: MlflowRun | None = None
        self._reader = LogReader()
        self._ending, self._answered = threading.Event(), threading.Event()
        self._problem: str | None = f"no answer within {FINAL_WAIT_S:.0f} s"
        self._thread = threading.Thread(target=self._work, name="tracker", daemon=True)
        self._thread.start()

    def finish(self) -> str | None:
        """Sends the rest and ends the MLflow run. Returns what went wrong, if anything did."""
        self._ending.set()
        # Once the store has answered, an upload may take as long as it needs: its requests time out singly.
        if self._answered.wait(FINAL_WAIT_S):
            self._thread.join()
        return self._problem

    def _work(self) -> None:
        try:
            self._follow()
            store.retrying(self._send_the_rest)
            self._problem = None
        except Exception as error:
            self._problem = store.describe_outage(error, self._uri)
        finally:
            self._answered.set()

    def _send_the_rest(self) -> None:
        run, reader, self._run, self._reader = self._run, self._reader, None, LogReader()  # a retry starts afresh
        store.connect(self._uri, self._experiment)
        self._answered.set()
        _publish(run or MlflowRun(self._folder, self._uri), reader, self.failed)

    def _follow(self) -> None:
        """Sends new metrics every few seconds until the run ends, and warns of the first outage."""
        warned = is_tagged = False
        while not self._ending.is_set():
            try:
                if self._folder.summary.exists():
                    break
                if self._run is None:
                    self._run = MlflowRun(self._folder, self._uri)
                    self._run.set_status("RUNNING")
                    self._send_first_review(self._run)
                is_tagged = is_tagged or self._run.send_environment()
                self._run.send_metrics(self._reader.new_events(self._folder.log_files(), final=False))
            except Exception as error:  # the next round starts afresh, from what the store really has
                self._run, self._reader = None, LogReader()
                if not (warned or self._ending.is_set()):
                    problem = store.describe_outage(error, self._uri)
                    self._warn(f"MLflow can't be reached ({problem}). Training goes on.")
                warned = True
            self._ending.wait(SEND_EVERY_S if self._run and is_tagged else TRY_EVERY_S)
        self._ending.wait()

    def _send_first_review(self, run: MlflowRun) -> None:
        try:
            run.send_review()
        except ImportError as error:
            self._warn(f"MLflow gets only the curves for now: {store.describe_outage(error, self._uri)}.")


def _publish(run: MlflowRun, reader: LogReader, failed: bool = False) -> None:
    """Sends all that MLflow lacks of a run that has ended, and sets its final status."""
    folder = run.folder
    run.send_metrics(reader.new_events(folder.log_files()))
    summary = read_summary(folder) if folder.summary.exists() else None
    if summary:
        if summary["mlflow_run_id"] != run.id:
            write_json(folder.summary, read_json(folder.summary) | {"mlflow_run_id": run.id})
        run.send_totals(summary)
        status = "FINISHED"
    elif folder.failure.exists():
        status = read_json(folder.failure)["status"]
    else:
        status = "FAILED" if failed or run.status == "FAILED" else "KILLED"
    refusal = None
    try:
        if summary and not read_record(folder).is_withheld:
            try:
                log_run_model(run, summary)
            except NotRegistered as error:  # the run is whole without that
                refusal = error
        run.send_files()
        run.send_review()
        if figures := read_figures(folder, run.record.run_id):
            send_figures(run.client, run.client.get_run(run.id), figures)
    except (ImportError, InputError):  # a missing library or a damaged file: waiting won't help, and the run is over
        run.set_status(status)
        raise
    run.delete_duplicates()
    run.set_status(status)
    if refusal:
        raise refusal
