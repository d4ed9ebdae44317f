"""Compares models by their scores on the same rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truetune.errors import counted
from truetune.evaluation.intervals import Interval, change, describe, interval
from truetune.evaluation.label_figures import label_changes, label_intervals
from truetune.evaluation.task import UNSTOPPED, ScoredRow
from truetune.job.method import Directions
from truetune.job.schema import EPISODE_METRICS
from truetune.train.selection import better


@dataclass
class Scores:
    """One model's numbers for each row."""

    name: str
    tokens: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # each summed over its row's tokens
    groups: list[str] = field(default_factory=list)  # each row's prompt, hashed
    metrics: dict[str, list[float | None]] = field(default_factory=dict)  # None where one doesn't apply
    labelled: list[ScoredRow] = field(default_factory=list)  # a classifier's answers, with their probabilities

    def add(self, row: ScoredRow) -> None:
        self.tokens.append(row["tokens"])
        self.losses.append(row["loss"])
        self.groups.append(row["group"])
        if "probability" in row:
            self.labelled.append({name: row[name] for name in ("answer", "reference", "probability", "group")})
        for name, score in row["scores"].items():
            self.metrics.setdefault(name, []).append(score)

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """Those of the metrics that apply to some row. Read it only once every row has been added."""
        found = {name: interval(scores, self.groups) for name, scores in self.metrics.items()}
        return {name: each for name, each in found.items() if each} | label_intervals(self.labelled)

    @property
    def loss(self) -> float | None:
        """Rows that are all prompts alone have none."""
        return math.fsum(self.losses) / sum(self.tokens) if any(self.tokens) else None


def compare(models: list[Scores], directions: Directions, left_out: int = 0, seen: int = 0) -> dict[str, Any]:
    """Returns what `eval --json` prints: the models' means and intervals, and their differences from the first.

    Of the rows whose prompt was in a run's training data, so many were `left_out`, and the `seen` were scored.
    """
    first, differences, means = models[0], [], []
    for later in models[1:]:
        found = {
            name: change(scores, later.metrics[name], first.groups)
            for name, scores in first.metrics.items()
            if name != UNSTOPPED and name in later.metrics
        } | label_changes(first.labelled, later.labelled)
        if later.tokens == first.tokens:  # or else their losses are over different things
            losses = (
                [x if count else None for x, count in zip(each.losses, each.tokens, strict=True)]
                for each in (first, later)
            )
            found["loss"] = change(next(losses), next(losses), first.groups, first.tokens)
        differences += [
            {"name": later.name, "metric": name, **each, "better": better(name, EPISODE_METRICS | dict(directions))}
            for name, each in found.items()
            if each
        ]
    intervals, every_metric = [], dict.fromkeys(name for each in models for name in (*each.metrics, *each.intervals))
    for model in models:
        own = model.intervals
        means.append(
            {"name": model.name, "loss": model.loss}
            | {name: own[name]["mean"] if name in own else None for name in every_metric}
        )
        intervals += [
            {
                "name": model.name,
                "metric": name,
                **each,
                "rows": sum(x is not None for x in model.metrics.get(name, model.tokens)),
            }
            for name, each in own.items()
            if name != UNSTOPPED
        ]
    counts = {"rows": len(first.tokens), "training_rows": seen, "left_out": left_out}
    return counts | {"models": means, "intervals": intervals, "differences": differences}


def _cell(metric: str, mean: float | None) -> str:
    return "-" if mean is None else format(mean, ".1%" if metric == UNSTOPPED else ".4f")


def describe_comparison(comparison: dict[str, Any]) -> Iterator[str]:
    """Yields the lines of a table of the models, and then a sentence on each difference."""
    models, rows = comparison["models"], comparison["rows"]
    names = [name for name in models[0] if name != "name" and any(each[name] is not None for each in models)]
    seen, left_out = comparison["training_rows"], comparison["left_out"]
    heading = counted(rows, "training row" if seen == rows else "row")
    table = [[heading, *("never stopped" if name == UNSTOPPED else name for name in names)]]
    table += [[each["name"], *(_cell(name, each[name]) for name in names)] for each in models]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])
    if left_out:
        yield f"Left out: {counted(left_out, 'row')} whose prompt a run was trained on. --keep-seen scores every row."
    elif 0 < seen < rows:
        yield f"Among them: {counted(seen, 'row')} whose prompt a run was trained on."
    for metric in (name for name in models[0] if name not in ("name", "loss", *names)):
        yield f"{metric} applies to none of the rows."
    for each in (each for each in comparison["intervals"] if each["rows"] < rows):
        yield f"{each['metric']} of {each['name']} applies to only {counted(each['rows'], 'row')}."
    if len(models) == 1:
        for each in comparison["intervals"]:
            yield "{metric} {mean:.4f} (95% interval {low:.4f} to {high:.4f})".format_map(each)
    for name in dict.fromkeys(model["name"] for model in models[1:]):
        own = {each["metric"]: each for each in comparison["differences"] if each["name"] == name}
        yield f"{name}, against {models[0]['name']}:"
        yield from (f"  {metric} {describe(each, each['better'])}" for metric, each in own.items())
        if "loss" in names and "loss" not in own:
            yield "  loss can't be compared, since their tokens differ"
