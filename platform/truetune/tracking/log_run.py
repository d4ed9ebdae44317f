"""Sends any trainer's log to MLflow as one run, for `truetune logs --mlflow`."""

import hashlib
import time
import uuid
from collections.abc import Sequence

from truetune.signals.digest import Digest
from truetune.signals.event import Event
from truetune.storage.location import Location
from truetune.tracking.curves import Curves, Points, points_of
from truetune.tracking.review import describe_log, send_review
from truetune.tracking.rows import gets_rows, problems_to_send
from truetune.tracking.store import connect, reporting_outage, request_timeout, resolve_uri

TAG = "truetune.log"
SEND_EVERY_S, SEND_EVERY_EVENTS, TIMEOUT_S = 3.0, 20_000, 60
ADVICE = "Run the same command again when it answers."


class LogRun:
    """A log's MLflow run. An earlier run with the same name, or else paths, is reused if its points agree."""

    def __init__(self, uri: str, experiment: str, name: str | None, paths: Sequence[Location]) -> None:
        self._uri, self._paths = resolve_uri(uri, "--mlflow"), [str(path) for path in paths]
        self._name = name or ("stdin" if self._paths[0] == "-" else paths[0].name)
        known_as = name or [str(path.resolve()) if path.is_file() else uuid.uuid4().hex for path in paths]
        self._key = hashlib.sha256(ascii(known_as).encode()).hexdigest()
        self._waiting, self._sent_at = list[Event](), time.monotonic()
        self._curves: Curves | None = None
        self._points: Points = {}
        self._names: dict[str, str] = {}
        with reporting_outage(self._uri, ADVICE):
            self._client, self._experiment_id = connect(self._uri, experiment)

    def add(self, events: list[Event]) -> None:
        self._waiting += (event for event in events if event.has_metrics)
        is_due = time.monotonic() > self._sent_at + SEND_EVERY_S
        if len(self._waiting) > SEND_EVERY_EVENTS or (self._waiting and is_due):
            self._send()

    def finish(self, digest: Digest) -> str:
        """Sends the remaining metrics and the description, ends the run, and returns its id."""
        run_id = self._send()
        with reporting_outage(self._uri, ADVICE):
            with_rows = gets_rows(None, self._uri, self._client.get_run(run_id).info.artifact_uri)
            problems = problems_to_send(digest.problems, with_rows)
            send_review(self._client, run_id, describe_log(self._paths, digest, problems), problems, {})
            self._client.set_terminated(run_id)
        return run_id

    def _send(self) -> str:
        points = points_of(self._waiting, self._names)
        new = {key: point for key, point in points.items() if key not in self._points}
        self._points |= new
        with reporting_outage(self._uri, ADVICE), request_timeout(TIMEOUT_S):
            if self._curves is None or self._curves.contradict(new):
                self._curves, new = self._find_or_create(), self._points
            self._curves.send(new)
        self._waiting, self._sent_at = [], time.monotonic()
        return self._curves.run_id

    def _find_or_create(self) -> Curves:
        for run in self._client.search_runs([self._experiment_id], f"tags.`{TAG}` = '{self._key}'"):
            curves = Curves(self._client, run)
            if curves.are_continued_by(self._points):
                return curves
        tags = {TAG: self._key, "mlflow.source.name": "truetune logs"}
        return Curves(self._client, self._client.create_run(self._experiment_id, None, tags, self._name[:250]))
