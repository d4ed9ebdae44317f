"""The `truetune` program: gathers the commands, and turns errors into messages and exit statuses."""

import gc
import os
import sys
from typing import Annotated

import typer

from truetune import __version__
from truetune.cli.data import commands as data_commands
from truetune.cli.diagnosis import commands as diagnosis_commands
from truetune.cli.jobs import commands as job_commands
from truetune.cli.models import commands as model_commands
from truetune.cli.runs import commands as run_commands
from truetune.cli.terminal import guard_output
from truetune.errors import InputError, Stopped, TruetuneError

app = typer.Typer(
    help="Fine-tune and distil language models on Ray. The same job gives the same bytes on any number of workers.\n\n"
    "Start with `truetune data import` on your own file, or with `truetune init` for a demo.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(job_commands.app)
app.add_typer(model_commands.app)
app.add_typer(diagnosis_commands.app)
app.add_typer(run_commands.app)
app.add_typer(data_commands.app, name="data")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"truetune {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(100_000)  # at the default, collecting takes a sixth of the time of our imports
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    guard_output()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="truetune")
    except TruetuneError as error:
        print(error if isinstance(error, Stopped) else f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
