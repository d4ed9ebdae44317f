"""What the commands' flags need beyond Typer's own."""

from typing import Any

import typer
from typer.core import TyperCommand


def option(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, **more)


class ManyAdapters(TyperCommand):
    """Lets one --adapters take several values, which the parser by itself doesn't."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded, listing = list[str](), False
        for argument in args:
            if argument.startswith("-"):
                listing = argument.partition("=")[0] == "--adapters"
            elif listing and expanded[-1] != "--adapters":
                expanded.append("--adapters")
            expanded.append(argument)
        return super().parse_args(ctx, expanded)
