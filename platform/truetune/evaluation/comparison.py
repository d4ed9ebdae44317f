"""Compares models by their scores on the same rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truetune.errors import counted
from truetune.evaluation.bootstrap import describe, interval
from truetune.evaluation.task import UNSTOPPED, ScoredRow
from truetune.train.selection import is_lower_better


@dataclass
class Scores:
    """One model's numbers for each row."""

    name: str
    tokens: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # each summed over its row's tokens
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def add(self, row: ScoredRow) -> None:
        self.tokens.append(row["tokens"])
        self.losses.append(row["loss"])
        for name, score in row["scores"].items():
            self.metrics.setdefault(name, []).append(score)

    @property
    def means(self) -> dict[str, float | None]:
        """Rows that are all prompts alone have no loss."""
        metrics = {name: math.fsum(scores) / len(scores) for name, scores in self.metrics.items()}
        return {"loss": math.fsum(self.losses) / sum(self.tokens) if any(self.tokens) else None, **metrics}


def compare(models: list[Scores], left_out: int = 0, seen: int = 0) -> dict[str, Any]:
    """Returns what `eval --json` prints: each model's means, and each later model's differences from the first.

    Of the rows whose prompt was in a run's training data, so many were `left_out`, and the `seen` were scored.
    """
    first, differences = models[0], []
    for later in models[1:]:
        found = {
            name: interval(np.subtract(later.metrics[name], scores))
            for name, scores in first.metrics.items()
            if name != UNSTOPPED
        }
        if later.tokens == first.tokens and any(first.tokens):  # or else their losses are over different things
            tokens = np.array(first.tokens)
            found["loss"] = interval(np.subtract(later.losses, first.losses)[tokens > 0], tokens[tokens > 0].tolist())
        differences += [{"name": later.name, "metric": name, **each} for name, each in found.items()]
    means = [{"name": model.name, **model.means} for model in models]
    counts = {"rows": len(first.tokens), "training_rows": seen, "left_out": left_out}
    return counts | {"models": means, "differences": differences}


def describe_comparison(comparison: dict[str, Any]) -> Iterator[str]:
    """Yields the lines of a table of the models, and then a sentence on each difference."""
    models, rows = comparison["models"], comparison["rows"]
    names = [name for name in models[0] if name != "name" and models[0][name] is not None]
    seen, left_out = comparison["training_rows"], comparison["left_out"]
    heading = counted(rows, "training row" if seen == rows else "row")
    table = [[heading, *("never stopped" if name == UNSTOPPED else name for name in names)]]
    table += [[each["name"], *(format(each[n], ".1%" if n == UNSTOPPED else ".4f") for n in names)] for each in models]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])
    if left_out:
        yield f"Left out: {counted(left_out, 'row')} whose prompt a run was trained on. --keep-seen scores every row."
    elif 0 < seen < rows:
        yield f"Among them: {counted(seen, 'row')} whose prompt a run was trained on."
    for name in dict.fromkeys(model["name"] for model in models[1:]):
        own = {each["metric"]: each for each in comparison["differences"] if each["name"] == name}
        yield f"{name}, against {models[0]['name']}:"
        yield from (f"  {metric} {describe(each, rows, is_lower_better(metric))}" for metric, each in own.items())
        if "loss" in names and "loss" not in own:
            yield "  loss can't be compared, since their tokens differ"
