"""Puts a run's figures into words: whether it worked, what changed, and what to warn of."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from truetune.evaluation.intervals import describe, gain_of, sign_of
from truetune.job.schema import Job
from truetune.runs.results.registration import is_worse_than_start
from truetune.runs.results.summary import VAL_MANIFEST, Metrics
from truetune.signals.event import TRAIN_SAMPLE
from truetune.train.selection import Directions, better, has_rewards

LARGE_LOSS = 0.05  # the share of the improvement that rounding may cost
MANY_UNSTOPPED = 0.25
COLLAPSED = math.log(2)  # the rise in the chosen answers' cross-entropy at which a token's probability has halved
COLLAPSE = (
    "The chosen answers' log-probability is collapsing: a token of theirs is under half as likely as at the start, so "
    "the model is leaving both answers behind. Lower train.learning_rate, or set preference.sft_weight, as to 0.2."
)


def method_of(job: Job) -> str:
    """Returns how a recorded job trains, as in "LoRA of rank 16 on a 4-bit base and the DPO loss"."""
    method = f"LoRA of rank {job.lora.r}" if job.lora else "every weight"
    method += " on a 4-bit base" if job.model.quantize else ""
    return method + (f" and the {name} loss" if (name := _loss_name(job)) else "")


def _loss_name(job: Job) -> str | None:
    """Returns what a job's method is called, if that is more than fine-tuning or plain distillation."""
    if job.preference:
        return job.preference.loss.upper()
    if job.grpo:
        return "GRPO"
    return "on-policy distillation" if job.on_policy else None


def is_dead(summary: dict[str, Any], vocabulary: int) -> bool:
    """Returns whether the model ended up giving every token the same probability, as after a diverged run."""
    return math.isclose(
        summary["final_val"].get("ce_loss", summary["final_val"]["loss"]), math.log(vocabulary), rel_tol=1e-4
    )


def is_collapsing(history: Sequence[Metrics]) -> bool:
    """Returns whether a preference run's latest validation is the first in which the chosen answers have collapsed."""
    losses = [point["val_ce_loss"] for point in history if "val_reward_margin" in point]
    return bool(losses) and losses[-1] > losses[0] + COLLAPSED >= max(losses[:-1])


def largest_loss(before: Metrics, after: Metrics, saved: Metrics, directions: Directions) -> tuple[float, str]:
    """Returns the largest share of a figure's gain that saving the model costs, and that figure's name.

    A loss that rounding happens to lower counts too: that is noise, which other rows will pay for.
    """
    shares = [(0.0, "loss")]
    for name in sorted(saved.keys() & before.keys() & after.keys() - {"perplexity", "accuracy", "unstopped"}):
        rose = after[name] > before[name]  # with no stated direction, the way that it moved counts as its gain
        sign = {"higher": 1, "lower": -1, None: 1 if rose else -1}[better(name, directions)]
        if (gain := sign * (after[name] - before[name])) > 0:
            lost = sign * (after[name] - saved[name])
            is_measure = name == "loss" and not is_sampled(after)
            shares.append(((abs(lost) if is_measure else lost) / gain, name))
    return max(shares)


def has_validation(summary: dict[str, Any]) -> bool:
    """Returns whether the summary's figures are of a val manifest, and not of a sample of train rows."""
    return bool(summary["validated_on"] == VAL_MANIFEST)


def figure_prefix(summary: dict[str, Any]) -> str:
    """Returns what the names of the summary's figures start with, wherever a person sees them."""
    return "val" if has_validation(summary) else TRAIN_SAMPLE


def task_changes(summary: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yields each task metric's name, its figures before and after, and its change in words."""
    results = summary.get("eval") or {"metrics": {}}
    for name, each in results["metrics"].items():
        figures = "{0[mean]:.4f} -> {1[mean]:.4f} (95% interval {1[low]:.4f} to {1[high]:.4f})"
        change = describe(each["change"], each["better"])
        yield name, figures.format(each["before"], each["after"]), change


def is_sampled(figures: Metrics) -> bool:
    """Returns whether a validation's figures, with or without their val_, are of answers that the model sampled."""
    return has_rewards(figures) or "logprob_gap" in (name.removeprefix("val_") for name in figures)


def unshown(figures: Metrics) -> set[str]:
    """Returns the validation figures that a report leaves out, since they would repeat another or mislead."""
    names = {"unstopped"}
    if is_sampled(figures):  # these only say how sure the model is of its own tokens
        names |= {"perplexity", "accuracy", "ce_loss", "kl_loss", "logprob_gap"}
    if has_rewards(figures):
        parts = {name for name in figures if name.startswith("rewards/")}
        names |= {"loss", *(parts if len(parts) == 1 else ())}
    return names


def headline(figures: Metrics) -> tuple[str, float]:
    """Returns the name and the value of the figure that a run is judged by: its loss, or GRPO's reward."""
    return ("reward", 0 - figures["loss"]) if has_rewards(figures) else ("loss", figures["loss"])


def verdict(summary: dict[str, Any]) -> str:
    """Returns a few words on whether the run worked, by its first task metric or else by its loss."""
    if summary.get("diverged"):
        return "It diverged"
    if (summary.get("unstopped") or 0) >= MANY_UNSTOPPED:
        return f"{summary['unstopped']:.0%} of its answers never stop"
    if not has_validation(summary):
        return "It was not validated"
    for name, _, change in task_changes(summary):
        return f"Its {name} is {change.rpartition(': ')[2]}".replace("is too few", "has too few")
    name, moved, move = ("reward", "rose", "rise") if has_rewards(summary["final_val"]) else ("loss", "fell", "fall")
    if not summary["loss_improved"]:
        return f"Its {name} did not {move}"
    is_noise = summary["loss_change"] and not sign_of(summary["loss_change"])
    return f"Its {name} {moved}, but within noise" if is_noise else f"Its {name} {moved}"


def result_warnings(summary: dict[str, Any]) -> Iterator[str]:
    start, end = summary["initial_val"], summary["final_val"]
    if "unstopped" in end and not summary["eval"]:
        yield (
            "The eval section or a scorer's file changed on a resume, so the task metrics of the start and the end "
            "don't compare. To compare them, give `truetune eval` both the base and this run."
        )
    if not (summary["diverged"] or is_sampled(end)) and (summary["unstopped"] or 0) >= MANY_UNSTOPPED:
        yield (
            f"{summary['unstopped']:.0%} of the model's answers didn't stop, and were cut off. It hasn't learnt where "
            "an answer ends: train for more steps, or at a higher train.learning_rate."
        )
    if is_sampled(end) and (cut_off := max(end["cut_off"], summary["unstopped"] or 0)) >= MANY_UNSTOPPED:
        yield f"{cut_off:.0%} of the sampled answers were cut off. If they need more room, raise max_new_tokens."
    if "reward_margin" in end and end["ce_loss"] > start["ce_loss"] + COLLAPSED:
        yield COLLAPSE
    metrics = (summary["eval"] or {"metrics": {}})["metrics"]
    for name, _, change in task_changes(summary):
        if gain_of(metrics[name]["change"], metrics[name]["better"]) < 0:
            yield f"The model's {name} is worse than at its start: {change.rpartition(': ')[0]}."
    before, after, shipped = summary["initial_val"]["loss"], summary["final_val"]["loss"], summary["shipped_val"]
    if summary["diverged"]:
        yield "The run diverged: its model predicts nothing, and isn't registered. Lower train.learning_rate."
    elif after > before and is_worse_than_start(summary):
        (name, first), (_, last) = headline(start), headline(end)
        yield f"The model is worse than its start: {figure_prefix(summary)}_{name} went from {first:.4f} to {last:.4f}."
    elif (
        shipped
        and (lost := largest_loss(start, end, shipped, {name: each["better"] for name, each in metrics.items()}))[0]
        > LARGE_LOSS
    ):  # only under the job's model.dtype
        yield (
            f"Rounding the saved model has shifted its {lost[1]} by {lost[0]:.0%} of the gain. "
            "Leave model.dtype out, and it is saved in a dtype that keeps what it learnt."
        )
