"""A progress bar on stderr: the only thing that sends control codes to the terminal."""

import sys

from rich.console import Console
from rich.progress import Progress, ProgressColumn

from truetune.cli.terminal import guard_output, unguarded


class ProgressBar(Progress):
    """Draws nothing unless stderr is a terminal. What is printed meanwhile goes above it, with its codes escaped."""

    def __init__(self, *columns: str | ProgressColumn, auto_refresh: bool = True) -> None:
        stderr = unguarded(sys.stderr)
        console = Console(file=stderr, force_terminal=stderr.isatty(), soft_wrap=True)
        super().__init__(*columns, console=console, auto_refresh=auto_refresh, disable=not stderr.isatty())

    def start(self) -> None:
        if not (self.disable or self.live.is_started):
            super().start()
            guard_output()  # Rich has put streams of its own in place, until it stops

    def stop(self) -> None:
        if self.live.is_started:
            super().stop()
