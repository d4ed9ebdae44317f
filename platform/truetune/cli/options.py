"""Extends Typer's handling of command-line flags."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from truetune.errors import InputError

if TYPE_CHECKING:
    from truetune.job.schema import Scoring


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


Timeout = Annotated[float, option("SECONDS", "The longest that one call of a scorer may take.", min=0.001, max=86_400)]
JudgeModel = Annotated[str | None, option("M", "For --metric judge: the server's name for it, or a local model.")]
JudgeUrl = Annotated[
    str | None, option("URL", "The judge's OpenAI-compatible server, such as http://127.0.0.1:8080/v1.")
]
Rubric = Annotated[str | None, option("TEXT", "What the judge is to count as a good answer.")]
Labels = Annotated[
    str | None, option("A,B", "Hold each answer to these labels, or to the targets of a .jsonl manifest.")
]
Tools = Annotated[list[str] | None, option("FILE:F", "A function that the model may call. By default, a run's own.")]
Env = Annotated[str | None, option("FILE:F", "A function that replies to each answer. By default, a run's own.")]
MaxTurns = Annotated[int | None, option("N", "The most answers in an episode; a run's own, or else 8.", min=1, max=400)]
SamplerUrl = Annotated[
    str | None, option("URL", "A vLLM server of the model, or of its base, which writes the answers.")
]
JsonSchema = Annotated[str | None, option("FILE", "Hold each answer to this JSON schema.")]


def scoring_of(metrics: list[str], timeout: float, model: str | None, url: str | None, rubric: str | None) -> "Scoring":
    """Returns a job's `scoring` section, from the flags that stand for its keys."""
    from pydantic import ValidationError

    from truetune.job.file import broken_rule
    from truetune.job.schema import JUDGE, Scoring
    from truetune.preflight.judges import with_its_folder

    judge = {key: value for key, value in {"model": model, "url": url, "rubric": rubric}.items() if value is not None}
    try:
        scoring = Scoring.model_validate({"timeout_seconds": timeout, "judge": judge or None})
    except ValidationError as errors:
        error = errors.errors()[0]
        flag = {"model": "--judge-model", "url": "--judge-url", "rubric": "--rubric"}.get(
            str(error["loc"][-1]), "--timeout"
        )
        fault = "a judge needs it. Add it" if error["type"] == "missing" else f"{broken_rule(error)}. Change it"
        raise InputError(f"{flag}: {fault}.") from None
    if scoring.judge and JUDGE not in metrics:
        raise InputError("--judge-model and --rubric go with the metric judge. Add --metric judge.")
    return scoring.model_copy(update={"judge": scoring.judge and with_its_folder(scoring.judge)})
