"""The whole story of a run: check, prepare, train, merge, publish."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from truetune import atomic
from truetune.errors import InputError, TruetuneError, first_line
from truetune.job.base_model import fetch_weights
from truetune.job.schema import Job
from truetune.launch import on_existing_cluster
from truetune.launch.assignment import Assignment
from truetune.launch.cluster import ray_cluster, shortage, size_workers
from truetune.launch.datasets import Delivery, tokenise_manifest
from truetune.launch.trainer import fit
from truetune.runs.checks import Examined, Inputs, check_inputs, examine
from truetune.runs.folder import RunFolder, read_json, write_json
from truetune.runs.outline import outline_model
from truetune.runs.record import library_versions, read_record, write_record
from truetune.runs.summary import summarise
from truetune.signals.event import Event
from truetune.signals.log_files import LogReader
from truetune.tracking.store import resolve_uri, without_credentials
from truetune.tracking.sync import Tracker

Show = Callable[[Event], None]


def run_job(job: Job, job_path: Path, show: Show) -> dict[str, Any]:
    """Runs a job to its end and returns its summary. `show` is handed each event on the way."""
    inputs = check_inputs(job, job_path)
    uri = resolve_uri(job.mlflow.tracking_uri)
    folder = inputs.folder
    if folder.summary.exists():
        with folder.lock():
            _say(show, "state_change", message=f"{job.output} is already finished.")
            record = read_record(folder)
            write_record(folder, record, job=record["job"] | {"mlflow": _mlflow_settings(job, uri)})
            _publish(Tracker(folder, uri), folder, show)
        return read_json(folder.summary)

    outline = outline_model(job, inputs.base)
    with ExitStack() as running:
        with ray_cluster(job.cluster):
            tokens = {
                split: tokenise_manifest(manifest, outline.encoder) for split, manifest in inputs.manifests.items()
            }
            data = examine(inputs, outline, {split: each.index_tables() for split, each in tokens.items()})
            job = _resolve(inputs.job, data, show)
            fetch_weights(inputs.base)
            running.enter_context(folder.lock())
            _record(inputs, job, data, uri)
            running.enter_context(_tracked(folder, uri, show))
            _say(
                show,
                "config",
                total_parameters=outline.total_parameters,
                trainable_parameters=outline.trainable_parameters,
                examples=len(data.training.examples),
                total_steps=data.training.total_steps,
                tokens_per_step=data.training.tokens_per_step,
            )
            deliveries = {
                "train": Delivery.of(data.training, tokens["train"]),
                "val": Delivery.of(data.validation, tokens.get("val", tokens["train"])),
            }
            attempt, reader = folder.next_attempt(), LogReader()

            def follow() -> None:
                for event in reader.new_events(folder.log_files(attempt), final=False):
                    show(event)

            assignment = Assignment(job, inputs.base, folder, attempt, deliveries["train"].plan, data.longest)
            history = fit(assignment, deliveries, follow)
        if job.lora:
            from truetune.merge.adapter import merge_adapter

            _say(show, "state_change", message="Merging the adapter into the model.")
            with atomic.new_folder(folder.model) as output:
                merge_adapter(inputs.base, folder.adapter, output)
        write_json(folder.summary, summarise(history, "val" in tokens, len(data.validation.examples)))
    return read_json(folder.summary)


def _resolve(job: Job, data: Examined, show: Show) -> Job:
    cluster = size_workers(job.cluster, data.training.packs_per_step)
    warnings = list(data.warnings)
    if lacking := shortage(cluster):
        if not on_existing_cluster():
            raise InputError(f"cluster: {lacking}")
        warnings.append(f"{lacking} Waiting for the cluster to grow.")
    for warning in warnings:
        _say(show, "warning", message=warning)
    return job.with_values("train", packs_per_step=data.training.packs_per_step).model_copy(update={"cluster": cluster})


def _mlflow_settings(job: Job, uri: str) -> dict[str, Any]:
    return job.mlflow.model_dump() | {"tracking_uri": without_credentials(uri)}


def _record(inputs: Inputs, job: Job, data: Examined, uri: str) -> None:
    folder = inputs.folder
    pins: dict[str, Any] = {
        split: {"path": index.manifest.path, "sha256": index.manifest.sha256, "examples": len(index.examples)}
        for split, index in data.indexes.items()
    }
    pins["model"] = {"name": inputs.base.name, "pin": inputs.identity["model"]}
    write_record(
        folder,
        inputs.earlier(),
        job=job.model_dump() | {"mlflow": _mlflow_settings(job, uri)},
        identity=inputs.identity,
        pins=pins,
        versions=library_versions(),
    )
    atomic.write_file(folder.rejections, "".join(f"{line}\n" for line in data.rejections).encode())
    folder.failure.unlink(missing_ok=True)


@contextmanager
def _tracked(folder: RunFolder, uri: str, show: Show) -> Iterator[None]:
    tracker = Tracker(folder, uri)
    tracker.start()
    try:
        yield
    except BaseException as error:
        status = "FAILED" if isinstance(error, Exception) else "KILLED"
        cause = str(error) if isinstance(error, TruetuneError) else first_line(error)
        write_json(folder.failure, {"status": status, "cause": cause, "timestamp": time.time()})
        raise
    finally:
        _publish(tracker, folder, show)


def _publish(tracker: Tracker, folder: RunFolder, show: Show) -> None:
    if problem := tracker.finish():
        command = f"truetune sync {shlex.quote(str(folder.path))}"
        _say(
            show,
            "warning",
            message=f"MLflow is not up to date ({problem}). Nothing is lost: run `{command}`.",
        )


def _say(show: Show, event_type: str, **data: Any) -> None:
    show(Event(time.time(), "system", event_type, data))
