"""The commands that diagnose a finished run. Each imports what it needs when it runs."""

from typing import Annotated

import typer

from truetune.cli.options import option
from truetune.cli.running import interruptible

app = typer.Typer()

Run = Annotated[str, typer.Argument(metavar="RUN", help="A finished run's folder or its URI.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


@app.command()
def report(
    run: Run,
    output: Annotated[str | None, option("FILE", "Left out: report.html in the run's folder.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that isn't a report.")] = False,
) -> None:
    """Write one HTML page on what a run's model gets wrong. It needs no network."""
    from truetune.cli.diagnosis.reporting import write_run_report

    with interruptible():
        write_run_report(run, output, overwrite)


@app.command()
def audit(
    run: Run, top: Annotated[int, option("N", "How many rows to list.", min=1)] = 20, as_json: AsJson = False
) -> None:
    """Rank a run's train and validation rows by how likely their targets are wrong.

    It also lists prompts with several targets, and validation rows that are nearly training rows.
    """
    from truetune.cli.diagnosis.auditing import audit_run

    with interruptible():
        audit_run(run, top, as_json)


@app.command()
def blame(
    run: Run,
    prompt: Annotated[str, option("TEXT", "It is put to the model as `generate` would.")],
    answer: Annotated[str | None, option("TEXT", "Left out: the model's own.")] = None,
    top: Annotated[int, option("N", "How many rows to list, and to leave out of a proof.", min=1)] = 10,
    prove: Annotated[bool, typer.Option("--prove", help="Train again without them, and without random rows.")] = False,
    as_json: AsJson = False,
) -> None:
    """Rank a run's train rows by how much they taught an answer.

    The first question computes every row's gradient, on the cluster that RAY_ADDRESS names or else on a private Ray.
    Later ones take seconds.
    """
    from truetune.cli.diagnosis.blaming import blame_answer

    with interruptible("Run the same command again: it keeps the gradients that are done."):
        blame_answer(run, prompt, answer, top, prove, as_json)
