"""The commands that look at runs and what they leave behind. Each imports what it needs when it runs."""

from typing import Annotated

import typer

from truetune.cli.options import option
from truetune.cli.running import interruptible
from truetune.errors import InputError
from truetune.storage.location import locate

app = typer.Typer()

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder or its URI: a job's output.")]


@app.command()
def runs(
    folder: Annotated[str, typer.Argument(metavar="[DIR]", help="A folder of runs, or its URI.")] = "runs",
    as_json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete finished runs' checkpoints, which --from, forget and blame use.")
    ] = False,
) -> None:
    """List the runs in a folder, with their state, steps, size and best figures."""
    from truetune.cli.runs.listing import list_runs

    list_runs(locate(folder), as_json, prune)


@app.command()
def cache(
    folders: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DIR]...", help="Each a data.cache or a distill.cache. Left out: the usual places."),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete those entries, unless a command is using them.")
    ] = False,
    older_than: Annotated[
        float | None, option("DAYS", "Only entries unused for so long. With --prune, 30 if left out.", min=0)
    ] = None,
    kind: Annotated[list[str] | None, option("K", "Only tokens, teacher, kernels, checks, models or origins.")] = None,
) -> None:
    """Show what the caches hold, or prune them.

    Whatever is deleted is made again when a job needs it.
    """
    from truetune.cli.runs.caches import show_caches

    show_caches(folders or [], kind or [], older_than, prune)


@app.command()
def logs(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Log files, a run's or another trainer's folder, or - for stdin."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as one line of JSON.")] = False,
    events: Annotated[bool, typer.Option("--events", help="Print each event as one line of text.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on reading as the files grow.")] = False,
    mlflow: Annotated[str | None, option("URI", "Make or update one run at this tracking URI.")] = None,
    experiment: Annotated[str, option("NAME", "That run's experiment.")] = "truetune",
    run_name: Annotated[str | None, option("NAME", "That run's name; the first file's if left out.")] = None,
    encoding: Annotated[str, option("NAME", "Such as utf-16, which PowerShell writes.")] = "utf-8",
) -> None:
    """Read any trainer's log into a summary, events or an MLflow run."""
    from truetune.cli.runs.logs import LogsOptions, show_logs

    with interruptible():
        show_logs(LogsOptions(paths, as_json, events, follow, encoding, mlflow, experiment, run_name))


@app.command()
def sync(
    run: Run,
    mlflow: Annotated[str | None, option("URI", "The tracking URI, if not the one that the run recorded.")] = None,
) -> None:
    """Bring MLflow up to date from a run folder. It is safe to repeat."""
    from truetune.runs.folder import RunFolder
    from truetune.tracking.sync import sync_run

    print(f"{sync_run(RunFolder(locate(run).absolute()), mlflow)} is up to date.")


@app.command()
def verify(
    run: Run,
    replay: Annotated[bool, typer.Option("--replay", help="Also train again, and compare the weights.")] = False,
    after_step: Annotated[
        int, typer.Option("--from", metavar="STEP", min=0, help="Replay from this step's checkpoint; 0 is the start.")
    ] = 0,
    workers: Annotated[int | None, typer.Option(min=1, help="Replay on this many workers.")] = None,
) -> None:
    """Check a run against its record.

    It covers the data, the base model, the teacher, the adapter, the model and the checkpoints.
    """
    from truetune.cli.runs.findings import report_findings
    from truetune.runs import verification
    from truetune.runs.folder import RunFolder

    if (after_step or workers) and not replay:
        raise InputError("--from and --workers are options of a replay. Add --replay.")
    folder = RunFolder(locate(run).absolute())
    report_findings(verification.verify(folder), f"{run} doesn't match its record")
    if replay:
        from truetune.cli.progress import RunDisplay
        from truetune.launch.replay import replay as replay_run
        from truetune.session.display import Display

        with interruptible(), RunDisplay() as screen:
            finding = replay_run(folder, after_step, workers, Display(screen.show))
        report_findings([finding], "The replay gave other bytes")
    print(f"{run} matches its record{', and the replay gave the same bytes' if replay else ''}.")


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000) -> None:
    """Serve MLflow's UI for the local store, on loopback."""
    from truetune.tracking.ui import serve_ui

    serve_ui(port)
