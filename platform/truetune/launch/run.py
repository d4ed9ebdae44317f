"""The whole story of a run: check, prepare, train, merge, publish."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from truetune.job.schema import Job
from truetune.launch.cluster.connect import ray_cluster
from truetune.preflight.inputs import Inputs, check_inputs
from truetune.preflight.memo import Memo
from truetune.preflight.planning import PlannedRun
from truetune.runs.failure import failure_recorded, translate_errors
from truetune.runs.results.summary import Metrics, read_summary
from truetune.session.display import Display
from truetune.session.driver import export, finish_run, reopen, with_store
from truetune.storage.location import AnyPath
from truetune.tracking.sync import tracked


def run_job(
    job: Job, job_path: AnyPath, display: Display, memo: Memo | None = None, from_run: str | None = None
) -> dict[str, Any]:
    """Runs a job to its end, resuming any earlier run in its output folder, and returns its summary.

    `from_run` names another run, whose steps are reused as far as they are the job's too.
    """
    job, uri = with_store(job)
    inputs = check_inputs(job, job_path, memo).reusing_named(from_run)
    folder = inputs.folder
    with folder.lock(), translate_errors(folder), ExitStack() as until_the_end:

        def track() -> None:
            """Starts to send the run to MLflow, and to record any failure, until `run_job` returns."""
            until_the_end.enter_context(tracked(folder, uri, display.warn))
            until_the_end.enter_context(failure_recorded(folder))

        is_finished = reopen(inputs, display)
        if is_finished:
            track()
        else:
            make_model(inputs, display, on_record=track)
        export(inputs, display)
    return read_summary(folder)


def make_model(inputs: Inputs, display: Display, on_record: Callable[[], None] = lambda: None) -> None:
    """Prepares, trains and merges. Calls `on_record` once every check has passed and run.json is written."""
    with ray_cluster(inputs.job.cluster, meanwhile=inputs.model_info):
        planned, history = train_on_ray(inputs, display, on_record)
    finish_run(planned, history, display)


def train_on_ray(
    inputs: Inputs, display: Display, on_record: Callable[[], None] = lambda: None
) -> tuple[PlannedRun, list[Metrics]]:
    """Prepares and trains on the Ray that is connected. Returns the run, and its history of metrics."""
    # These import Ray, which a refusal or a finished run shouldn't wait for.
    from truetune.launch.cluster.capacity import wait_for_room
    from truetune.launch.fit import fit
    from truetune.launch.prepare import prepare

    wait_for_room(inputs.job.cluster, display)
    prepared = prepare(inputs, display, on_record)
    return prepared.planned, fit(prepared.config, prepared.plan_datasets, display)
