"""Sends the figures of `truetune eval` to their run in MLflow, as metrics with a tag that says what each measures."""

import json
import queue
import threading
from collections.abc import Sequence
from typing import Any

from truetune.errors import TruetuneError
from truetune.runs.record import RunRecord
from truetune.runs.results.figures import Figure
from truetune.tracking import store
from truetune.tracking.mlflow_run import search_runs

WAIT_S = 4.0  # for all of one run's requests
MAX_TAG_LENGTH = 8000
DESCRIBING = {"manifest", "sha256", "rows", "metric", "conditions"}


class Unreachable(TruetuneError):
    """The store is down or refuses the login, so it would fail any other run too."""


def send_figures(client: Any, run: Any, figures: Sequence[Figure]) -> None:
    """Sends those of the figures that the MLflow run lacks."""
    from mlflow.entities import Metric, RunTag

    metrics, tags = [], []
    for figure in {figure.name: figure for figure in figures}.values():
        at = round(figure.timestamp * 1000)
        metrics += [
            Metric(x, value, at, figure.step) for x, value in figure.values.items() if x not in run.data.metrics
        ]
        if (tag := f"truetune.{figure.name}") not in run.data.tags:
            tags.append(RunTag(tag, json.dumps(figure.model_dump(include=DESCRIBING))[:MAX_TAG_LENGTH]))
    if metrics or tags:
        client.log_batch(run.info.run_id, metrics=metrics, tags=tags, synchronous=True)


def send_without_delay(uri: str, record: RunRecord, figures: Sequence[Figure]) -> bool:
    """Sends figures within WAIT_S, or raises Unreachable. Returns whether the store has the run: it creates none."""
    if (database := store.database_of(uri)) and not database.exists():
        return False
    store.import_mlflow(uri)  # which takes seconds that are not the store's
    outcome: queue.SimpleQueue[bool | Exception] = queue.SimpleQueue()

    def send() -> None:
        try:
            outcome.put(_send_if_known(store.open_client(uri), record, figures))
        except Exception as error:  # MLflow passes on the errors of its HTTP and SQL libraries
            outcome.put(error)

    threading.Thread(target=send, name="figures", daemon=True).start()
    try:
        found = outcome.get(timeout=WAIT_S)
    except queue.Empty:
        raise Unreachable(f"no answer within {WAIT_S:.0f} s") from None
    if isinstance(found, Exception):
        raise Unreachable(store.describe_outage(found, uri))
    return found


def _send_if_known(client: Any, record: RunRecord, figures: Sequence[Figure]) -> bool:
    ids = store.experiments_named(client, {*record.experiments, record.job.mlflow.experiment})
    runs = search_runs(client, ids, record.run_id) if ids else []
    if runs:
        send_figures(client, runs[0], figures)
    return bool(runs)
