"""The commands that take a job. Each imports what it needs when it runs, so that `--help` is quick."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from truetune.cli.running import CARRY_ON, interruptible, warn

if TYPE_CHECKING:
    from truetune.job.schema import Job

app = typer.Typer()

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file. `truetune schema` lists its keys.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Dotted overrides, such as cluster.workers=3."),
]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Made if it isn't there.")] = Path(),
    config: Annotated[
        Path | None, typer.Option("--from", metavar="CONFIG", help="A config of TRL, Axolotl or LLaMA-Factory.")
    ] = None,
    gpus: Annotated[int, typer.Option(min=1, metavar="N", help="How many GPUs that config runs on.")] = 1,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="With --from, replace a job that differs.")] = False,
) -> None:
    """Write jobs to start from, and the files that a cluster needs.

    A file that is already there is kept. With --from, write one job and the commands that import its data.
    """
    from truetune.cli.jobs.project import start_from_config, start_project

    if config:
        start_from_config(folder, config, gpus, overwrite)
    else:
        start_project(folder)


@app.command()
def train(
    job: JobFile,
    overrides: Overrides = None,
    from_run: Annotated[
        str | None, typer.Option("--from", metavar="RUN", help="Reuse this run's steps, as far as they are the job's.")
    ] = None,
) -> None:
    """Run a job, or resume it.

    It runs on the cluster that RAY_ADDRESS names, or else on a private local Ray. Ctrl-C saves a checkpoint.
    """
    loaded = _read_job(job, overrides)

    from truetune.cli.jobs.reports import describe_run
    from truetune.cli.progress import RunDisplay

    with interruptible(CARRY_ON), RunDisplay() as screen:
        from truetune.launch.run import run_job
        from truetune.session.display import Display

        summary = run_job(loaded, job, Display(screen.show), from_run=from_run)
    print(describe_run(str(loaded.output), summary), flush=True)


@app.command()
def forget(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder or its URI.")],
    ids: Annotated[list[str], typer.Option("--id", metavar="ID...", help="The ids of the rows to forget.")],
    output: Annotated[str, typer.Option(metavar="FOLDER", help="The new run's folder.")],
    more_ids: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
) -> None:
    """Make the run that never saw some rows.

    It reuses RUN's steps before their first use, and leaves RUN as it is. Run again, it resumes.
    """
    from truetune.cli.jobs.forgetting import forget_rows

    with interruptible(CARRY_ON):
        forget_rows(run, [*ids, *(more_ids or ())], output)


@app.command()
def sweep(
    job: JobFile,
    tries: Annotated[list[str], typer.Option("--try", metavar="KEY=A,B", help="A key and its values. Repeat it.")],
    overrides: Overrides = None,
    halving: Annotated[bool, typer.Option("--halving", help="Stop the worse half early, round by round.")] = False,
    every_model: Annotated[bool, typer.Option("--all", help="Merge, log and register every finished model.")] = False,
) -> None:
    """Train every combination of some values, and rank them. Run again, it resumes.

    Trials run side by side on Ray Tune, and each is an ordinary run.
    """
    from truetune.job.file import repeatable_override
    from truetune.job.grid import trials_of

    trials = trials_of(job, overrides or (), tries)
    loaded = _read_job(job, [*(overrides or ()), *(f"{key}={value}" for key, value in trials[0].values.items())])

    from truetune.cli.progress import RunDisplay
    from truetune.cli.runs.listing import show_ranking

    with interruptible(CARRY_ON), RunDisplay() as screen:
        from truetune.launch.sweep import run_sweep
        from truetune.session.display import Display

        result = run_sweep(trials, loaded.name, job, halving, every_model, Display(screen.show))
    show_ranking(
        result, trials, ["truetune", "train", str(job), *map(repeatable_override, overrides or ())], str(loaded.output)
    )


@app.command()
def check(
    job: JobFile,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows to show.")] = 3,
    memory: Annotated[
        float | None, typer.Option(min=0, metavar="GIB", help="What each worker will have, if not on this machine.")
    ] = None,
) -> None:
    """Check a job, and show its rows, steps and memory.

    It makes every check of `train`, without Ray and without loading weights.
    """
    loaded = _read_job(job, overrides)

    from truetune.preflight.inputs import check_inputs
    from truetune.preflight.planning import plan_run, tokenise_here
    from truetune.tracking.databricks import check_model_name
    from truetune.tracking.store import resolve_uri

    inputs = check_inputs(loaded, job)
    check_model_name(resolve_uri(loaded.mlflow.tracking_uri), loaded.mlflow.registered_model, "mlflow.registered_model")
    planned = plan_run(inputs, tokenise_here(inputs))

    from truetune.cli.jobs.previews import memory_warnings
    from truetune.cli.jobs.reports import describe_plan

    estimate = planned.memory(memory and memory * 2**30)
    warn([*planned.warnings(estimate.device == "cuda"), *planned.path_warnings, *memory_warnings(estimate, memory)])
    for note in planned.data.notes:
        print(note, file=sys.stderr)
    print(describe_plan(inputs, planned.info, planned.data, estimate, samples))


@app.command()
def pin(job: JobFile) -> None:
    """Write data hashes and model revisions into a job file.

    The rest of the file stays as it is.
    """
    from truetune.job.pins import pin_job

    for key, (old, new) in pin_job(job).items():
        print(f"{key}: {new} ({'unchanged' if old == new else 'changed' if old else 'new'})")


@app.command()
def schema() -> None:
    """Print the job file's keys, as a JSON Schema."""
    from truetune.job.schema import Job

    print(json.dumps(Job.model_json_schema(), indent=2))


def _read_job(path: Path, overrides: list[str] | None) -> "Job":
    from truetune.job.file import load_job

    return load_job(path, overrides or ())
