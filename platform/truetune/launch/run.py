"""The whole story of a run: check, prepare, train, merge, publish."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from truetune.job.schema import Job
from truetune.job.submission import refuse_temporary_results
from truetune.launch import on_existing_cluster
from truetune.launch.cluster.connect import ray_cluster
from truetune.launch.display import Display
from truetune.launch.milestones import record_finish, record_start, record_tracking, write_start
from truetune.preflight.checks import Inputs, check_inputs
from truetune.runs.failure import failure_recorded, translate_errors
from truetune.runs.folder import read_json
from truetune.runs.outputs import merge_adapter, restore_model
from truetune.storage.location import locate
from truetune.tracking.store import database_of, resolve_uri, without_credentials
from truetune.tracking.sync import tracked


def run_job(job: Job, job_path: Path, display: Display) -> dict[str, Any]:
    """Runs a job to its end, from wherever an earlier command left it, and returns its summary."""
    uri = resolve_uri(job.mlflow.tracking_uri)
    refuse_temporary_results(locate(str(job.output)), database_of(uri))
    inputs = check_inputs(job.with_values("mlflow", tracking_uri=without_credentials(uri)), job_path)
    folder = inputs.folder
    with folder.lock(), translate_errors(folder), ExitStack() as until_the_end:

        def track() -> None:
            until_the_end.enter_context(tracked(folder, uri, display.warn))
            until_the_end.enter_context(failure_recorded(folder))

        if folder.summary.exists():
            display.say(f"{job.output} is already finished.")
            if restore_model(folder):
                display.say("Its model was gone, and is merged again from the adapter.")
            record_tracking(inputs)
            track()
        else:
            make_model(inputs, display, on_start=track)
    return read_json(folder.summary)


def make_model(inputs: Inputs, display: Display, on_start: Callable[[], None] = lambda: None) -> None:
    """Prepares, trains and merges. Calls `on_start` once every check has passed and the run is on record."""
    job, base, folder = inputs.job, inputs.base, inputs.folder
    info = cache(inputs.model_info)
    with ray_cluster(job.cluster, meanwhile=info):
        # These import Ray, which a refusal or a finished run shouldn't wait for.
        from truetune.launch import fit, prepare, teacher_cache
        from truetune.launch.cluster import capacity, visibility

        capacity.wait_for_room(job.cluster, display)
        if on_existing_cluster():
            visibility.check_nodes(inputs)
        prepared = prepare.prepare(inputs, info(), display)
        config, caches, plan_datasets = prepared.config, prepared.data.caches, prepared.plan_datasets
        record_start(inputs, prepared.job, info(), prepared.data)
        on_start()
        if job.model.from_scratch:
            config = replace(config, trainer=replace(config.trainer, model=write_start(inputs, info().config)))
        if caches:
            environments = teacher_cache.fill_caches(config, caches, plan_datasets, display)
            config = replace(config, cache_environments=environments)
        history = fit.fit(config, plan_datasets, display)
    if job.lora:
        display.say("Merging the adapter into the model.")
        for warning in merge_adapter(folder, base, job.model.dtype):
            display.warn(warning)
    for warning in record_finish(folder, info(), prepared.data, history):
        display.warn(warning)
