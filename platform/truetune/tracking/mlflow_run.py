"""Mirrors a run folder to one run in MLflow."""

import io
import json
import threading
import time
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML

from truetune.export.merge.writing import METADATA
from truetune.job.schema import flatten
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.outputs.files import require_whole
from truetune.runs.record import RunRecord, read_record
from truetune.runs.report.of_run import run_report
from truetune.signals.digest import PROBLEM_TYPES, Digest
from truetune.signals.event import Event
from truetune.signals.log_files import LogReader
from truetune.storage.location import locate
from truetune.storage.uris import without_credentials
from truetune.tracking.curves import Curves, points_of
from truetune.tracking.review import JOB, describe_run, send_review, tables_of
from truetune.tracking.rows import failure_to_send, gets_rows, problems_to_send, record_to_send
from truetune.tracking.store import connect, experiments_named, request_timeout
from truetune.tracking.sweep_run import PARENT_TAG, parent_run

RUN_TAG = "truetune.run_id"
MUTABLE = ("cluster.", "mlflow.", "output", "export")
MAX_PARAM_LENGTH = 6000
_DATASETS = threading.Lock()  # a SQL store fails when two of a sweep's trials add the same dataset at once
DIGEST_LENGTH = 32  # MLflow allows 36 characters


class MlflowRun:
    """Finds or creates a folder's MLflow run. Each method sends only what is missing, so any can be repeated."""

    def __init__(self, folder: RunFolder, uri: str) -> None:
        self.folder, self.record = folder, _public_record(folder)
        current = self.record.job.mlflow.experiment
        self.client, experiment_id = connect(uri, current)
        earlier = experiments_named(self.client, set(self.record.experiments) - {current})
        self._experiment_ids = sorted({experiment_id, *earlier})
        run = self._find_or_create(experiment_id)
        self.id: str = run.info.run_id
        self.experiment_id: str = run.info.experiment_id
        self.status: str = run.info.status
        self._with_rows = gets_rows(self.record.job.mlflow.rows, uri, run.info.artifact_uri)
        self._curves = Curves(self.client, run)
        self._send_settings(has_params=bool(run.data.params))

    def send_metrics(self, events: Iterable[Event]) -> None:
        """Sends the metrics of Truetune's own events, and not those that a library printed in a worker."""
        self._curves.send(points_of((event for event in events if "raw_message" not in event.data), {}))

    def send_review(self) -> None:
        """Sends the run's description, its tables of samples and problems, and a job file that reproduces it."""
        folder, record, digest, answers = self.folder, _public_record(self.folder), Digest(), []
        merged = read_json(folder.model / METADATA) if (folder.model / METADATA).exists() else {}
        for message in (*record.warnings, *merged.get("warnings", ())):
            digest.add(Event(record.started, "system", "warning", {"message": message}))
        for event in LogReader().new_events(folder.log_files()):
            if "raw_message" not in event.data or event.event_type in PROBLEM_TYPES:
                digest.add(event)
                if event.event_type == "inference":
                    answers.append(event)
        tables = tables_of(folder, answers) if self._with_rows else None
        problems = problems_to_send(digest.problems, self._with_rows)
        send_review(
            self.client, self.id, describe_run(folder, record, digest, problems, tables), problems, tables or {}
        )
        job_file = io.StringIO()
        job = {name: section for name, section in record.job.model_dump(mode="json").items() if section is not None}
        YAML().dump(job, job_file)  # with every pin, and every default that the run chose
        self.client.log_text(self.id, job_file.getvalue(), JOB)

    def send_files(self) -> None:
        folder, with_rows = self.folder, self._with_rows
        self.client.log_dict(self.id, record_to_send(_public_record(folder), with_rows), folder.record.name)
        for path in (folder.summary, folder.rejections) if with_rows else (folder.summary,):
            if path.exists():
                with path.local_copy() as file:
                    self.client.log_artifact(self.id, str(file))
        if folder.summary.exists():
            self.client.log_text(self.id, run_report(folder, with_rows).html().decode(), folder.report.name)
        failure = folder.failure.name
        if folder.failure.exists():
            self.client.log_dict(self.id, failure_to_send(read_json(folder.failure), with_rows), failure)
        elif any(file.path == failure for file in self.client.list_artifacts(self.id)):
            # MLflow's client can't delete an artifact.
            self.client.log_dict(self.id, {"status": "RESUMED", "cause": "The run went on after this."}, failure)
        if with_rows and folder.logs.exists():
            with folder.logs.local_copy() as logs:
                self.client.log_artifacts(self.id, str(logs), "logs")
        self.send_environment()

    def send_output(self, output: str, has_changed: bool = False) -> None:
        """Sends `adapter` or `gguf` as artifacts, if the folder has it and the run hasn't."""
        sent = {file.path: file.file_size for file in self.client.list_artifacts(self.id, output)}
        made = read_record(self.folder).outputs.get(output, {})  # what a user has put beside those stays here
        files = {name: path for name in made if (path := self.folder.path / output / name).exists()}
        sizes = {name: path.stat().st_size for name, path in files.items()}
        if not sizes or (not has_changed and all(sent.get(f"{output}/{name}") == size for name, size in sizes.items())):
            return
        require_whole(self.folder, output)
        for name, path in files.items():
            with path.local_copy() as copy, request_timeout(sizes[name] // 2**20):
                self.client.log_artifact(self.id, str(copy), output)

    def send_totals(self, summary: dict[str, Any]) -> None:
        """Sends a finished run's time, and the tokens of all its steps."""
        totals = {
            "total_training_time_s": summary["total_training_time_s"],
            "total_tokens": self._curves.total("tokens"),
        }
        self._curves.send(
            {(name, summary["total_steps"]): (value, round(time.time() * 1000)) for name, value in totals.items()}
        )

    def send_environment(self) -> bool:
        """Tags the run with what it is computed with, such as its path. Returns whether the workers have said yet."""
        record = read_record(self.folder)  # they add to it
        if record.device:
            self.tag(flatten({"device": record.last_device, "versions": record.versions}))
        return bool(record.device)

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self.client.update_run(self.id, status)
        elif status != self.status:
            self.client.set_terminated(self.id, status)
        self.status = status

    def delete_duplicates(self) -> None:
        """Deletes the folder's other runs, which a server that hung may create after the request was retried."""
        for run in self._search():
            if run.info.run_id != self.id:
                self.client.delete_run(run.info.run_id)

    def _search(self) -> list[Any]:
        return search_runs(self.client, self._experiment_ids, self.record.run_id)

    def _find_or_create(self, experiment_id: str) -> Any:
        if runs := self._search():
            return runs[0]
        started = round(self.record.started * 1000)
        tags = {RUN_TAG: self.record.run_id, "mlflow.source.name": "truetune train"}
        if sweep := self.record.sweep:
            tags[PARENT_TAG] = parent_run(self.client, experiment_id, dict(sweep))
        return self.client.create_run(experiment_id, started, tags, self.record.job.name)

    def _send_settings(self, has_params: bool) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag, Param

        settings = flatten(self.record.job.model_dump(mode="json")) | self.record.used
        # A param can never change, so what may differ between attempts goes into tags.
        mutable = {key: settings.pop(key) for key in list(settings) if key.startswith(MUTABLE)}
        self.tag(mutable | {"mlflow.runName": settings["name"]})
        if has_params:
            return
        inputs = [
            DatasetInput(
                Dataset(
                    name=locate(pin.path).name,
                    digest=pin.sha256[:DIGEST_LENGTH],
                    source_type=pin.file.partition("://")[0] if "://" in pin.file else "local",
                    source=json.dumps({"uri": pin.path}),
                    profile=json.dumps({"num_rows": pin.examples, "sha256": pin.sha256}),
                ),
                [InputTag("mlflow.data.context", context), InputTag("sha256", pin.sha256)],
            )
            for split, context in (("train", "training"), ("val", "validation"))
            for name, pin in self.record.pins.manifests.items()
            if name.partition(".")[0] == split
        ]
        with _DATASETS:
            self.client.log_inputs(self.id, inputs)
        params = [Param(key, str(value)[:MAX_PARAM_LENGTH]) for key, value in settings.items() if value is not None]
        self.client.log_batch(self.id, params=params, synchronous=True)

    def tag(self, values: dict[str, Any]) -> None:
        from mlflow.entities import RunTag

        names = {key: key if key == "mlflow.runName" else f"truetune.{key}" for key in values}
        tags = [RunTag(names[key], str(value)) for key, value in values.items() if value not in (None, "")]
        self.client.log_batch(self.id, tags=tags, synchronous=True)


def search_runs(client: Any, experiment_ids: list[str], run_id: str) -> list[Any]:
    """Returns the MLflow runs that are tagged with this Truetune run id: the real one, and then any duplicates."""
    query = f"tags.`{RUN_TAG}` = '{int(run_id, 16):032x}'"
    runs = client.search_runs(experiment_ids, query, order_by=["attributes.run_id"])
    return sorted(runs, key=lambda run: -len(run.data.params))  # a duplicate has none


def _public_record(folder: RunFolder) -> RunRecord:
    """Returns the run's record with only the safe parts of its tracking URI, whoever wrote the file."""
    record = read_record(folder)
    uri = record.job.mlflow.tracking_uri
    job = record.job.with_values("mlflow", tracking_uri=uri and without_credentials(uri))
    return record.model_copy(update={"job": job})
