"""The commands. Each imports what it needs when it runs, so that `--help` and a refusal are quick."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from truetune.errors import InputError, TruetuneError

app = typer.Typer(
    help="Fine-tune language models on Ray. The same job gives the same bytes on any number of workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file (YAML).")]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder: a job's output.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Dotted overrides, such as cluster.workers=3."),
]


@app.command()
def train(job: JobFile, overrides: Overrides = None) -> None:
    """Run a job, on the cluster that RAY_ADDRESS names or else on a private local Ray."""
    from truetune.job.file import load_job

    loaded = load_job(job, overrides or ())

    from truetune.cli.progress import RunDisplay
    from truetune.cli.reports import describe_run
    from truetune.launch.run import run_job

    try:
        with RunDisplay() as display:
            summary = run_job(loaded, job, display.show)
    except KeyboardInterrupt:
        raise TruetuneError("Interrupted. Run the same command again to carry on.") from None
    print(describe_run(loaded, summary))


@app.command()
def check(job: JobFile, overrides: Overrides = None) -> None:
    """Make every check of `train` and show the plan, without Ray and without loading weights."""
    from truetune.job.file import load_job

    loaded = load_job(job, overrides or ())

    from truetune.cli.reports import describe_plan
    from truetune.data.tokens import tokenise_all
    from truetune.runs.checks import check_inputs, examine
    from truetune.runs.outline import outline_model
    from truetune.tracking.store import resolve_uri

    inputs = check_inputs(loaded, job)
    resolve_uri(loaded.mlflow.tracking_uri)
    outline = outline_model(loaded, inputs.base)
    tables = {split: tokenise_all(manifest, outline.encoder) for split, manifest in inputs.manifests.items()}
    data = examine(inputs, outline, tables)
    for warning in data.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(describe_plan(inputs, outline, data))


@app.command()
def pin(job: JobFile) -> None:
    """Write the manifests' hashes and the model's revision into a job file, keeping the rest as it is."""
    from truetune.job.pins import pin_job

    for key, (old, new) in pin_job(job).items():
        print(f"{key}: {new} ({'unchanged' if old == new else 'changed' if old else 'new'})")


@app.command()
def logs(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Run folders, log files, or - for stdin.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as one line of JSON.")] = False,
) -> None:
    """Print the events in a run's logs."""
    from truetune.cli.logs import describe_event, events_in

    for path in paths:
        for event in events_in(path):
            print(event.to_json() if as_json else describe_event(event))


@app.command()
def sync(
    run: Run,
    mlflow: Annotated[
        str | None,
        typer.Option(metavar="URI", help="The tracking URI, if not the one that the run recorded."),
    ] = None,
) -> None:
    """Bring MLflow up to date from a run folder. It is safe to repeat."""
    from truetune.runs.folder import RunFolder
    from truetune.tracking.sync import sync_run

    print(f"{sync_run(RunFolder(run.absolute()), mlflow)} is up to date.")


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000) -> None:
    """Serve MLflow's UI for the local store, on loopback."""
    from truetune.tracking.ui import serve_ui

    serve_ui(port)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="truetune")
    except TruetuneError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
