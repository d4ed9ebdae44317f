"""Puts a run's figures into words: whether it worked, what changed, and what to warn of."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.evaluation import intervals
from truetune.job.method import Better, Method
from truetune.job.schema import Job
from truetune.runs.results.registration import is_worse_than_start
from truetune.runs.results.summary import VAL_MANIFEST, Metrics
from truetune.signals.event import TRAIN_SAMPLE
from truetune.train.selection import better

LARGE_LOSS = 0.05  # the share of the improvement that rounding may cost
MANY_UNSTOPPED = 0.25


@dataclass(frozen=True)
class TaskChange:
    """How a task metric has moved between a run's start and its kept step."""

    name: str
    figures: str  # the means before and after, with the interval of the second
    difference: intervals.Change
    better: Better | None

    @property
    def gain(self) -> int:
        """1 if the model is better by more than noise, -1 if it is worse, and else 0."""
        return intervals.gain_of(self.difference, self.better)

    @property
    def in_words(self) -> str:
        """The difference with its interval and its verdict."""
        return intervals.describe(self.difference, self.better)


def method_of(job: Job) -> str:
    """Returns how a recorded job trains, as in "LoRA of rank 16 on a 4-bit base and the DPO loss"."""
    words = f"LoRA of rank {job.lora.r}" if job.lora else "every weight"
    if job.model.quantize:
        words += " on a 4-bit base"
    if job.method.title:
        words += f" and the {job.method.title} loss"
    return words


def is_dead(summary: dict[str, Any], method: Method, vocabulary: int) -> bool:
    """Returns whether the model ended up giving every token the same probability, as after a diverged run."""
    cross_entropy = summary["final_val"]["ce_loss" if "ce_loss" in method.metrics else "loss"]
    return math.isclose(cross_entropy, math.log(vocabulary), rel_tol=1e-4)


def new_alarm(history: Sequence[Metrics], method: Method) -> str | None:
    """Returns the method's warning, if the latest validation is the first one to call for it."""
    if not (alarm := method.alarm):
        return None
    first, *later = (point[f"val_{alarm.metric}"] for point in history if "val_loss" in point)
    is_over = [value > first + alarm.rise for value in later]
    return alarm.message if is_over and is_over[-1] and not any(is_over[:-1]) else None


def largest_loss(before: Metrics, after: Metrics, saved: Metrics, job: Job) -> tuple[float, str]:
    """Returns the largest share of a figure's gain that saving the model costs, and that figure's name.

    A loss that rounding happens to lower counts too: that is noise, which other rows will pay for.
    """
    shares = [(0.0, "loss")]
    for name in sorted(saved.keys() & before.keys() & after.keys() - {"perplexity", "accuracy", "unstopped"}):
        rose = after[name] > before[name]  # with no stated direction, the way that it moved counts as its gain
        sign = {"higher": 1, "lower": -1, None: 1 if rose else -1}[better(name, job.directions)]
        if (gain := sign * (after[name] - before[name])) > 0:
            lost = sign * (after[name] - saved[name])
            is_measure = name == "loss" and not job.method.rollouts
            shares.append(((abs(lost) if is_measure else lost) / gain, name))
    return max(shares)


def has_validation(summary: dict[str, Any]) -> bool:
    """Returns whether the summary's figures are of a val manifest, and not of a sample of train rows."""
    return bool(summary["validated_on"] == VAL_MANIFEST)


def figure_prefix(summary: dict[str, Any]) -> str:
    """Returns what the names of the summary's figures start with, wherever a person sees them."""
    return "val" if has_validation(summary) else TRAIN_SAMPLE


def task_changes(summary: dict[str, Any]) -> list[TaskChange]:
    """Returns the change in each of the job's task metrics."""
    changes = []
    for name, each in (summary.get("eval") or {"metrics": {}})["metrics"].items():
        before, after = each["before"], each["after"]
        figures = (
            f"{before['mean']:.4f} -> {after['mean']:.4f} (95% interval {after['low']:.4f} to {after['high']:.4f})"
        )
        changes.append(TaskChange(name, figures, each["change"], each["better"]))
    return changes


def verdict(summary: dict[str, Any], method: Method) -> str:
    """Returns a few words on whether the run worked, by its first task metric or else by its loss."""
    if summary.get("diverged"):
        return "It diverged"
    if (summary.get("unstopped") or 0) >= MANY_UNSTOPPED:
        return f"{summary['unstopped']:.0%} of its answers never stop"
    if not has_validation(summary):
        return "It was not validated"
    if changes := task_changes(summary):
        first = changes[0]
        verb = "has" if intervals.has_too_few_rows(first.difference) else "is"
        return f"Its {first.name} {verb} {intervals.verdict(first.difference, first.better)}"
    name = method.headline
    moved, move = ("rose", "rise") if name == "reward" else ("fell", "fall")
    if not summary["loss_improved"]:
        return f"Its {name} did not {move}"
    is_noise = summary["loss_change"] and not intervals.sign_of(summary["loss_change"])
    return f"Its {name} {moved}, but within noise" if is_noise else f"Its {name} {moved}"


def result_warnings(summary: dict[str, Any], job: Job) -> Iterator[str]:
    """Yields what a user must be told of a finished run."""
    start, end, method = summary["initial_val"], summary["final_val"], job.method
    unstopped = summary["unstopped"] or 0
    if "unstopped" in end and not summary["eval"]:
        yield (
            "The eval section or a scorer's file changed on a resume, so the task metrics of the start and the end "
            "don't compare. To compare them, give `truetune eval` both the base and this run."
        )
    if not (summary["diverged"] or method.rollouts) and unstopped >= MANY_UNSTOPPED:
        yield (
            f"{unstopped:.0%} of the model's answers didn't stop, and were cut off. It hasn't learnt where "
            "an answer ends: train for more steps, or at a higher train.learning_rate."
        )
    if method.rollouts and (cut_off := max(end["cut_off"], unstopped)) >= MANY_UNSTOPPED:
        yield f"{cut_off:.0%} of the sampled answers were cut off. If they need more room, raise max_new_tokens."
    if (alarm := method.alarm) and end[alarm.metric] > start[alarm.metric] + alarm.rise:
        yield alarm.message
    for change in task_changes(summary):
        if change.gain < 0:
            yield f"The model's {change.name} is worse than at its start: {intervals.with_interval(change.difference)}."
    if summary["diverged"]:
        yield "The run diverged: its model predicts nothing, and isn't registered. Lower train.learning_rate."
    elif end["loss"] > start["loss"] and is_worse_than_start(summary):
        name = f"{figure_prefix(summary)}_{method.headline}"
        first, last = method.headline_of(start), method.headline_of(end)
        yield f"The model is worse than its start: {name} went from {first:.4f} to {last:.4f}."
    elif summary["shipped_val"]:
        share, figure = largest_loss(start, end, summary["shipped_val"], job)
        if share > LARGE_LOSS:  # which happens only under the job's own model.dtype
            yield (
                f"Rounding the saved model has shifted its {figure} by {share:.0%} of the gain. "
                "Leave model.dtype out, and it is saved in a dtype that keeps what it learnt."
            )
