"""Whether a run ended while its loss was still falling fast, so that a longer one would probably do better."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from truetune.evaluation.scoring.metrics import METRICS
from truetune.job.method import Method
from truetune.runs.folder import RunFolder
from truetune.runs.results.summary import Metrics
from truetune.signals.log_files import LogReader
from truetune.train.selection import better

FAST, LEAST = 0.1, 0.02  # a fall is fast if it is this share of the loss, and at least this much


def is_still_improving(folder: RunFolder, history: Sequence[Metrics], summary: dict[str, Any], method: Method) -> bool:
    """Compares the last validation with the latest one in the run's first two thirds.

    A run of one epoch may have no such validation. Its steps' losses stand in: each is of rows that were new to it.
    """
    steps, final = summary["total_steps"], summary["final_val"]
    if summary["kept_step"] != steps or method.rollouts or not summary["loss_improved"]:
        return False
    if (metrics := (summary.get("eval") or {}).get("metrics")) and all(_is_perfect(name, final) for name in metrics):
        return False
    earlier = [point["val_loss"] for point in history if "val_loss" in point and 0 < point["step"] <= steps * 2 / 3]
    if earlier:
        return _fell_fast(earlier[-1], final["loss"])
    losses, third = _step_losses(folder), steps // 3
    return bool(third and losses[-2 * third : -third]) and _fell_fast(
        fmean(losses[-2 * third : -third]), fmean(losses[-third:])
    )


def _is_perfect(metric: str, figures: Metrics) -> bool:
    """Returns whether a built-in metric has the best value that it can have."""
    return metric in METRICS and figures[metric] == (0 if better(metric, {}) == "lower" else 1)


def _fell_fast(before: float, after: float) -> bool:
    return before - after >= max(FAST * before, LEAST)


def _step_losses(folder: RunFolder) -> list[float]:
    events = LogReader().new_events(folder.first_workers_logs())
    steps = (each.data for each in events if each.event_type == "training_step" and "raw_message" not in each.data)
    return [loss for _, loss in sorted({step["step"]: step["loss"] for step in steps}.items())]
