"""The whole story of a run: check, prepare, train, merge, publish."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune.job.schema import Job
from truetune.job.submission import refuse_temporary_results
from truetune.launch import on_existing_cluster
from truetune.launch.cluster.connect import ray_cluster
from truetune.preflight.checks import CheckedData, Inputs, check_inputs
from truetune.preflight.memo import Memo
from truetune.runs.failure import failure_recorded, translate_errors
from truetune.runs.outputs.files import export_gguf, merge_adapter, restore_model
from truetune.runs.record import read_record, release
from truetune.runs.results.summary import Metrics, read_summary
from truetune.session.display import Display
from truetune.session.milestones import record_finish, record_start, record_tracking, write_start
from truetune.storage.location import locate
from truetune.storage.uris import without_credentials
from truetune.tracking.store import database_of, resolve_uri
from truetune.tracking.sync import tracked

if TYPE_CHECKING:
    from truetune.launch.prepare import Prepared


def run_job(job: Job, job_path: Path, display: Display, memo: Memo | None = None) -> dict[str, Any]:
    """Runs a job to its end, from wherever an earlier command left it, and returns its summary."""
    job, uri = with_store(job)
    inputs = check_inputs(job, job_path, memo)
    folder = inputs.folder
    if inputs.inherited:
        display.say(f"Keys that the job leaves out keep the values of its run: {', '.join(inputs.inherited)}.")
    with folder.lock(), translate_errors(folder), ExitStack() as until_the_end:

        def track() -> None:
            until_the_end.enter_context(tracked(folder, uri, display.warn))
            until_the_end.enter_context(failure_recorded(folder))

        was_withheld = release(folder)
        if folder.summary.exists():
            display.say(f"{job.output} is already finished.")
            if restore_model(folder):
                how = "is now merged" if was_withheld else "was gone, and is merged again"
                display.say(f"Its model {how} from the adapter.")
            record_tracking(inputs)
            track()
        else:
            make_model(inputs, display, on_start=track)
        for warning in export_gguf(folder, job.export.gguf, display.say) if job.export else ():
            display.warn(warning)
    return read_summary(folder)


def with_store(job: Job) -> tuple[Job, str]:
    """Returns the job with its MLflow store as a record may hold it, and the store's URI with any credentials."""
    uri = resolve_uri(job.mlflow.tracking_uri)
    refuse_temporary_results(locate(str(job.output)), database_of(uri))
    return job.with_values("mlflow", tracking_uri=without_credentials(uri)), uri


def make_model(inputs: Inputs, display: Display, on_start: Callable[[], None] = lambda: None) -> None:
    """Prepares, trains and merges. Calls `on_start` once every check has passed and the run is on record."""
    with ray_cluster(inputs.job.cluster, meanwhile=inputs.model_info):
        from truetune.launch import fit  # it imports Ray, which a refusal or a finished run shouldn't wait for
        from truetune.launch.cluster import capacity

        capacity.wait_for_room(inputs.job.cluster, display)
        prepared = start_run(inputs, display, on_start)
        history = fit.fit(prepared.config, prepared.plan_datasets, display)
    finish_run(inputs, prepared.data, history, display)


def start_run(inputs: Inputs, display: Display, on_start: Callable[[], None], runs: int = 1) -> "Prepared":
    """Does all that comes before the workers start, on a Ray cluster that so many `runs` share."""
    from truetune.launch import prepare, teacher_cache
    from truetune.launch.cluster import capacity, visibility

    if on_existing_cluster():
        visibility.check_nodes(inputs)
    info = inputs.model_info()
    prepared = prepare.prepare(inputs, info, display, runs)
    config, caches = prepared.config, prepared.data.caches
    record_start(inputs, prepared.job, info, prepared.data)
    on_start()
    if inputs.job.model.from_scratch:
        config = replace(config, trainer=replace(config.trainer, model=write_start(inputs, info.config)))
    if caches:  # the other runs wait for the teacher too, so it takes their share
        workers = min(config.cluster.most_workers * runs, capacity.useful_workers(config.cluster))
        cluster = config.cluster.model_copy(update={"workers": max(config.cluster.most_workers, workers)})
        environments = teacher_cache.fill_caches(
            replace(config, cluster=cluster), caches, prepared.plan_datasets, display
        )
        config = replace(config, cache_environments=environments)
    return replace(prepared, config=config)


def finish_run(inputs: Inputs, data: CheckedData, history: list[Metrics], display: Display) -> None:
    """Does all that comes after the workers have ended."""
    record = read_record(inputs.folder)
    if record.saved_in_fp32:
        display.say(f"The model is saved in fp32, since {record.saved_in_fp32}.")
    if inputs.job.lora and not record.is_withheld:
        display.say("Merging the adapter into the model.")
        for warning in merge_adapter(inputs.folder, inputs.base, record.saved_dtype):
            display.warn(warning)
    for warning in record_finish(inputs.folder, inputs.model_info(), data, history):
        display.warn(warning)
