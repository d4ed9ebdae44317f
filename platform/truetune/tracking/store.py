"""Resolves MLflow's tracking URI, connects to the store, and reports its outages."""

import importlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import tenacity
from filelock import FileLock

from truetune.errors import InputError, TruetuneError, first_line, quote, refusing
from truetune.storage.local import LocalPath
from truetune.storage.uris import split_uri, with_encoded_login, without_credentials, without_secrets
from truetune.tracking.databricks import experiment_name
from truetune.tracking.moved_store import ARTIFACTS, follow_move

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
LOCAL_STORE = f"{SQLITE}runs/mlflow.db"
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN", "PGPASSWORD")
PAUSES_S = (1, 3, 9)
BUSY = re.compile(r"(too many|error code|status:?) (429|50[234])\b|\b(429|50[234]) (Client|Server) Error")
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}

# Telemetry would leave the machine. By default, each call to a dead server blocks for four minutes.
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    TIMEOUT: "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@contextmanager
def environment_restored() -> Iterator[None]:
    """Takes our settings of MLflow's client back after the block, for a program that uses MLflow itself."""
    unset = [name for name in ENVIRONMENT if name not in os.environ]
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def resolve_uri(configured: str | None, key: str = "mlflow.tracking_uri") -> str:
    """Returns the configured, the environment's or the default tracking URI, with a SQLite path made absolute."""
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI") or LOCAL_STORE
    key = key if configured else "MLFLOW_TRACKING_URI"
    if uri.startswith(SQLITE):
        path, mark, options = uri.removeprefix(SQLITE).partition("?")
        with refusing(f"{key}: {quote(path)} starts at no user's home", "Write the path out.", RuntimeError):
            return uri_of(Path(unquote(path)).expanduser().absolute()) + mark + options
    if uri.startswith("file:") or not (re.match(r"[\w+.-]+://", uri) or uri == "databricks"):
        raise InputError(  # it doesn't quote the value, which may be a mistyped address with a password
            f"{key}: names a folder or lacks its scheme, and MLflow has dropped its file store. "
            f"Use a URI like {LOCAL_STORE} or http://127.0.0.1:5000."
        )
    return with_encoded_login(uri)


def database_of(uri: str) -> Path | None:
    """Returns the file of a SQLite store, and None for any other store."""
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0])) if uri.startswith(SQLITE) else None


def uri_of(database: Path) -> str:
    """Returns the tracking URI of a SQLite file."""
    return SQLITE + re.sub("[%?#]", lambda found: f"%{ord(found[0]):02X}", str(database))


def retrying(action: Callable[[], None]) -> None:
    """Runs the action, and again after each of a few pauses if a server or its proxy answers that it is busy."""
    with_retries = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_says_busy),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES_S)),
        stop=tenacity.stop_after_attempt(len(PAUSES_S) + 1),
        reraise=True,
    )
    with_retries(action)


def _says_busy(error: BaseException) -> bool:
    """Returns whether an error is a busy server's. MLflow and its HTTP library name the status only in their text."""
    return not isinstance(error, InputError) and BUSY.search(str(error)) is not None


@contextmanager
def request_timeout(seconds: int) -> Iterator[None]:
    """Gives each MLflow request in the block at least this long. Call `connect` first."""
    before = os.environ[TIMEOUT]
    os.environ[TIMEOUT] = str(max(seconds, int(before)))
    try:
        yield
    finally:
        os.environ[TIMEOUT] = before


def import_mlflow(uri: str) -> None:
    """Imports as much of MLflow as this store needs, with our defaults."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store" if uri.startswith(DATABASES) else "mlflow")
    logging.getLogger("mlflow").setLevel(logging.ERROR)


def open_client(uri: str) -> "MlflowClient":
    """Returns a client. Creates a SQLite store that doesn't exist."""
    import_mlflow(uri)
    from mlflow import MlflowClient

    database = database_of(uri)
    if database and not database.exists():
        _create(database)
    if database:
        follow_move(database)
    return MlflowClient(uri)  # whose registry is at MLFLOW_REGISTRY_URI, if that is set


def connect(uri: str, experiment: str) -> tuple["MlflowClient", str]:
    """Returns a client and the experiment's id. Creates the store and the experiment if they don't exist."""
    client = open_client(uri)
    database, experiment = database_of(uri), experiment_name(uri, experiment)
    from mlflow import MlflowException

    found = client.get_experiment_by_name(experiment)
    if not found:
        artifacts = database.with_name(ARTIFACTS).as_uri() if database else None
        try:
            return client, client.create_experiment(experiment, artifacts, EXPERIMENT_TAGS)
        except MlflowException:  # another run may have just made it
            found = client.get_experiment_by_name(experiment)
            if not found:
                raise
    if found.lifecycle_stage == "deleted":
        raise InputError(
            f"The experiment {quote(experiment)} is deleted in {without_credentials(uri)}. Restore it with "
            f"`mlflow experiments restore --experiment-id {found.experiment_id}`, or name another."
        )
    return client, found.experiment_id


def experiments_named(client: "MlflowClient", names: Iterable[str]) -> list[str]:
    """Returns the ids of those of the experiments that are there."""
    found = (client.get_experiment_by_name(experiment_name(client.tracking_uri, name)) for name in names)
    return [each.experiment_id for each in found if each]


def describe_outage(error: BaseException, uri: str) -> str:
    """Returns one line on why a request failed: the system's reason if there is one, not the HTTP library's."""
    if isinstance(error, ModuleNotFoundError):
        return f"the store, or that of its artifacts, needs the package {error.name}. Install it with pip"
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ConnectionError | TimeoutError):
            error = cause
        cause = cause.__cause__ or cause.__context__
    secrets = [os.environ.get(name, "") for name in SECRET_VARIABLES] + (split_uri(uri).secrets if "://" in uri else [])
    message = without_secrets(str(error).replace(uri, without_credentials(uri)), secrets)
    return first_line(Exception(message or type(error).__name__))


@contextmanager
def reporting_outage(uri: str, advice: str, problem: str | None = None) -> Iterator[None]:
    """Turns any error in the block, except an InputError, into a TruetuneError: `problem (cause). advice`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # MLflow passes on the errors of its HTTP and SQL libraries
        problem = problem or f"MLflow at {without_credentials(uri)} is not up to date"
        raise TruetuneError(f"{problem} ({describe_outage(error, uri)}). {advice}") from None


def _create(database: Path) -> None:
    """Creates a SQLite store atomically. MLflow takes many transactions, and a kill or a second builder ruins it."""
    from mlflow import MlflowClient

    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock"), tempfile.TemporaryDirectory(prefix="truetune-") as scratch:
        if not database.exists():
            MlflowClient(uri_of(Path(scratch, "mlflow.db"))).get_experiment_by_name("Default")
            LocalPath(database).write_atomically(Path(scratch, "mlflow.db").read_bytes())
