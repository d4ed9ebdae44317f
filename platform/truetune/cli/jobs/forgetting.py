"""`truetune forget`: trains the run that never saw some rows, and says where their text still is."""

import shlex
from collections.abc import Iterator, Sequence

from truetune.cli.jobs.reports import describe_run
from truetune.cli.progress import RunDisplay
from truetune.cli.running import warn
from truetune.errors import counted, printable, quote
from truetune.preflight.forgetting import Forgetting, write_without
from truetune.runs.folder import RunFolder
from truetune.runs.record import RunRecord, read_record
from truetune.runs.results.summary import read_summary
from truetune.runs.sweeps import run_named
from truetune.session.display import Display
from truetune.storage.location import locate
from truetune.tracking.sync import recorded_store

SHOWN_IDS = 10


def forget_rows(run: str, ids: Sequence[str], output: str) -> None:
    source, folder = run_named(locate(run).absolute()), RunFolder(locate(output).absolute())
    store = recorded_store(source)
    forgetting = write_without(source, set(ids), folder)
    if others := forgetting.same_prompt:
        shown = ", ".join(map(quote, others[:SHOWN_IDS])) + (" and more" if len(others) > SHOWN_IDS else "")
        warn([f"The new run keeps {counted(len(others), 'row')} with the prompt of a forgotten one: {shown}."])

    from truetune.launch.run import run_job

    job = forgetting.job.with_values("mlflow", tracking_uri=store)
    with RunDisplay() as screen:
        summary = run_job(job, folder.job, Display(screen.show), from_run=str(source.path))
    record, check = read_record(source), f"truetune verify {shlex.quote(output)} --replay"
    lines = [
        describe_run(output, summary),
        f"{output} never saw the {counted(len(set(ids)), 'row')}. To check that, run: {check}",
        "Their text, or what was learnt from it, is still in:",
        *(printable(f"  {place}") for place in _still_there(source, record, forgetting)),
        "Forgetting can't undo what these may have learnt from the same text:",
        *(printable(f"  {place}") for place in _beyond_reach(record)),
    ]
    print("\n".join(lines), flush=True)


def _still_there(source: RunFolder, record: RunRecord, forgetting: Forgetting) -> Iterator[str]:
    """Yields each place that Truetune knows to hold the rows, with the way to delete it."""
    job = record.job
    yield f"the old run, {source.path}, and any run, copy or export that was made from it"
    yield from (f"perhaps {run}, whose steps it reused, and that run in MLflow" for run in record.reused_from or ())
    yield from (f"the manifest {path}, and the file that it was imported from" for path in forgetting.holders)
    prune = "--prune --older-than 0"
    if job.data.cache:
        yield f"the token cache: truetune cache {shlex.quote(job.data.cache)} --kind tokens {prune}"
    else:
        yield f"the token cache of each machine that ran it: truetune cache --kind tokens {prune}"
    yield from (f"the teacher cache {pin.teacher_cache}" for pin in record.pins.manifests.values() if pin.teacher_cache)
    run_id = source.summary.exists() and read_summary(source)["mlflow_run_id"]
    yield (
        f"MLflow at {job.mlflow.tracking_uri}: the run {run_id or job.name} and its logged model. "
        "What you delete there stays until `mlflow gc`"
    )
    if record.registered:
        yield f"the registered model {record.registered}"
    if job.uses_judge and job.scoring.judge and job.scoring.judge.url:
        yield f"whatever the judge's server at {job.scoring.judge.url} keeps"


def _beyond_reach(record: RunRecord) -> Iterator[str]:
    job = record.job
    if not job.model.from_scratch:
        yield f"the base model, {job.model.name}"
    if job.model.adapter:
        yield f"the adapter that it goes on from, {job.model.adapter}"
    if job.method.teacher:
        yield f"the teacher, {job.method.teacher.name}"
    if record.sweep:
        yield "the sweep that chose its settings, and that sweep's other trials"
    yield "any teacher that wrote other rows of the data"
