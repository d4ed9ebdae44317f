"""Extends Typer's handling of command-line flags."""

from typing import Any

import typer
from typer.core import TyperCommand


def option(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, **more)


class ManyAdapters(TyperCommand):
    """A command whose --adapters flag takes several values, which Typer doesn't allow by itself."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded, listing = list[str](), False
        for argument in args:
            if argument.startswith("-"):
                listing = argument.partition("=")[0] == "--adapters"
            elif listing and expanded[-1] != "--adapters":
                expanded.append("--adapters")
            expanded.append(argument)
        return super().parse_args(ctx, expanded)
