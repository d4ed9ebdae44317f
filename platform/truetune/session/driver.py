"""What happens once in a run, before its workers start and after they end.

The command's own process does it, or else a Session's first worker.
"""

from collections.abc import Callable

from truetune.job.schema import Job
from truetune.job.submission import refuse_temporary_results
from truetune.preflight.inputs import Inputs
from truetune.preflight.planning import PlannedRun
from truetune.runs.outputs.files import export_gguf, merge_adapter, restore_model
from truetune.runs.record import read_record, release
from truetune.runs.results.summary import Metrics
from truetune.session.display import Display
from truetune.session.milestones import record_finish, record_start, record_tracking, write_start
from truetune.storage.location import locate
from truetune.storage.uris import without_credentials
from truetune.tracking.databricks import check_model_name
from truetune.tracking.store import database_of, resolve_uri


def with_store(job: Job) -> tuple[Job, str]:
    """Returns the job with its MLflow store as a record may hold it, and the store's URI with any credentials."""
    uri = resolve_uri(job.mlflow.tracking_uri)
    check_model_name(uri, job.mlflow.registered_model, "mlflow.registered_model")
    refuse_temporary_results(locate(str(job.output)), database_of(uri))
    return job.with_values("mlflow", tracking_uri=without_credentials(uri)), uri


def reopen(inputs: Inputs, display: Display) -> bool:
    """Returns whether the output holds a finished run, and lets a sweep's trial there be published from now on.

    For a finished run it also says so, merges a missing `model/` again, and records the job's MLflow settings.
    """
    folder = inputs.folder
    if inputs.inherited:
        display.say(f"Keys that the job leaves out keep the values of its run: {', '.join(inputs.inherited)}.")
    was_withheld = release(folder)
    if not folder.summary.exists():
        return False
    display.say(f"{inputs.job.output} is already finished.")
    if restore_model(folder):
        how = "is now merged" if was_withheld else "was gone, and is merged again"
        display.say(f"Its model {how} from the adapter.")
    record_tracking(inputs)
    return True


def show_findings(planned: PlannedRun, display: Display) -> None:
    """Shows the warnings and the notes of the checks."""
    for warning in planned.warnings(on_gpus=bool(planned.job.cluster.gpus_per_worker)):
        display.warn(warning)
    for note in planned.data.notes:
        display.say(note)


def begin_run(planned: PlannedRun, display: Display, on_record: Callable[[], None]) -> None:
    """Puts the run on record, calls `on_record`, and writes the random weights of a model that is trained anew."""
    inputs, sizes, plan, method = planned.inputs, planned.info.sizes, planned.data.training, planned.job.method
    display.event(
        "config",
        total_parameters=sizes.total - sizes.carried,
        trainable_parameters=sizes.trainable,
        examples=len(plan.examples),
        task_metrics=[*method.highlights, *(inputs.scorers.names if inputs.scorers else ())],
        headline=method.headline,
        total_steps=plan.total_steps,
        tokens_per_step=plan.tokens_per_step,
        on_policy=bool(method.rollouts),
        accuracy=method.accuracy_name,
    )
    record_start(inputs, planned.job, planned.info, planned.data)
    on_record()
    if inputs.job.model.from_scratch:
        write_start(inputs, planned.info.config)


def finish_run(planned: PlannedRun, history: list[Metrics], display: Display) -> None:
    """Merges any adapter into the model, and writes the model cards and the summary."""
    inputs, record = planned.inputs, read_record(planned.inputs.folder)
    if record.saved_in_fp32:
        display.say(f"The model is saved in fp32, since {record.saved_in_fp32}.")
    if inputs.job.lora and not record.is_withheld:
        display.say("Merging the adapter into the model.")
        for warning in merge_adapter(inputs.folder, inputs.base, record.saved_dtype):
            display.warn(warning)
    for warning in record_finish(inputs.folder, planned.info, planned.data, history):
        display.warn(warning)


def export(inputs: Inputs, display: Display) -> None:
    """Writes a finished run's GGUF file, if its job asks for one."""
    if inputs.job.export:
        for warning in export_gguf(inputs.folder, inputs.job.export.gguf, display.say):
            display.warn(warning)
