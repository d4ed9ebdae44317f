"""Tells a gain from noise, by drawing the rows again with replacement."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from truetune.data.randomness import key, mix

RESAMPLES = 2000
FEWEST_ROWS = 10  # below this, an interval is too rough to judge by


class Interval(TypedDict):
    mean: float
    low: float  # with `high`, the middle 95% of the resampled means
    high: float


def interval(values: Sequence[float] | np.ndarray, weights: Sequence[int] | None = None) -> Interval:
    """Returns the rows' mean and its interval. Given each row's difference between two models, it is paired.

    With `weights`, such as counts of tokens, each value is a sum over so many, and the mean is over all of those.
    """
    sums, count = np.asarray(values, np.float64), len(values)
    sizes = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    positions = np.arange(count, dtype=np.uint64)
    drawn = (mix(positions, key("bootstrap", number)) % np.uint64(count) for number in range(RESAMPLES))
    low, high = np.percentile([sums[rows].sum() / sizes[rows].sum() for rows in drawn], [2.5, 97.5])
    return {"mean": float(sums.sum() / sizes.sum()), "low": float(low), "high": float(high)}


def direction(difference: Interval, rows: int, lower_is_better: bool) -> int:
    """Returns 1 if a later model is better than an earlier by more than noise, -1 if it is worse, and else 0."""
    if rows < FEWEST_ROWS or difference["low"] <= 0 <= difference["high"]:
        return 0
    return 1 if (difference["low"] > 0) != lower_is_better else -1


def verdict(difference: Interval, rows: int, lower_is_better: bool) -> str:
    """Returns in words whether a later model is better than an earlier."""
    if difference["low"] == difference["high"] == 0:
        return "the same"
    if rows < FEWEST_ROWS:
        return "too few rows to tell from noise"
    words = {1: "better, by more than noise", 0: "within noise", -1: "worse, by more than noise"}
    return words[direction(difference, rows, lower_is_better)]


def describe(difference: Interval, rows: int, lower_is_better: bool) -> str:
    """Returns a difference such as "+0.1200 (95% interval +0.0500 to +0.1900): better, by more than noise"."""
    figures = "{mean:+.4f} (95% interval {low:+.4f} to {high:+.4f})".format_map(difference)
    return f"{figures}: {verdict(difference, rows, lower_is_better)}"
