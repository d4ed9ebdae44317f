"""Tells a gain from noise, with intervals that hold on few rows and at the ends of a score's range.

Each end of an interval is a quantile of the mean under random Dirichlet weights on the rows, after one more row has
been added at that end of the range (Gaffke, 2005). For scores of 0 or 1 that is Clopper and Pearson's exact interval,
and for the difference of two models' such scores it leaves out 0 just when the exact sign test says so.
"""

import math
from collections.abc import Hashable, Sequence
from typing import TypedDict

import numpy as np

from truetune.data.randomness import key, mix
from truetune.job.method import Better

MOST_DRAWS, FEWEST_DRAWS, NUMBERS = 20_000, 2_000, 2**21  # as many draws as that many random numbers allow
FEWEST_ROWS = 10  # with distinct prompts; below this, no change is called more than noise
Scores = Sequence[float | None]  # of each row; None where the metric doesn't apply


class Interval(TypedDict):
    mean: float
    low: float  # with `high`, 95%
    high: float


class Change(Interval):
    rows: int  # that both models have a score for
    changed: int  # and those whose score differs
    prompts: int  # the distinct ones among those rows


def interval(scores: Scores, prompts: Sequence[Hashable] | None = None) -> Interval | None:
    """Returns the mean of the rows that have a score, if any do, and its interval.

    Rows with one value in `prompts` aren't independent, and count as one draw of the data.
    """
    values, groups, sizes = _given([scores], prompts, None)
    if not len(sizes):
        return None
    low, high = (0.0, 1.0) if _are_shares(values) else (values.min(), values.max())
    ends = (min(low, 0), max(high, 0)) if low == high else (low, high)  # as of a reward of 0 or 2 that was always 2
    return _interval(values[0], sizes, groups, ends)


def change(
    before: Scores, after: Scores, prompts: Sequence[Hashable] | None = None, tokens: Sequence[int] | None = None
) -> Change | None:
    """As `interval`, for each row's difference between two models.

    With `tokens`, each score is a loss that is summed over so many, and the mean is over all of those.
    """
    values, groups, sizes = _given([before, after], prompts, tokens)
    if not len(sizes):
        return None
    differences = values[1] - values[0]
    widest = 1.0 if tokens is None and _are_shares(values) else float(np.abs(differences / sizes).max())
    found = _interval(differences, sizes, groups, (-widest, widest))
    return Change(**found, rows=len(sizes), changed=int(np.count_nonzero(differences)), prompts=int(groups.max()) + 1)


def _given(
    models: list[Scores], prompts: Sequence[Hashable] | None, tokens: Sequence[int] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the scores[models, rows] of the rows that every model has one for, their groups and their sizes."""
    values, numbers = np.array(models, np.float64), dict[Hashable, int]()  # None becomes NaN
    groups = np.array([numbers.setdefault(each, len(numbers)) for each in prompts or range(values.shape[1])], np.int64)
    sizes, has_all = np.array(tokens or [1] * len(groups), np.float64), ~np.isnan(values).any(0)
    return values[:, has_all], np.unique(groups[has_all], return_inverse=True)[1], sizes[has_all]


def _are_shares(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _interval(values: np.ndarray, sizes: np.ndarray, groups: np.ndarray, ends: tuple[float, float]) -> Interval:
    mean, sums, sizes = math.fsum(values) / math.fsum(sizes), np.bincount(groups, values), np.bincount(groups, sizes)
    order = np.lexsort((sizes, sums))  # so that the rows' order can't show
    sums, sizes = sums[order], sizes[order]
    added_size = (sizes**2).sum() / sizes.sum()  # of the prompt that a random row belongs to
    width, totals = len(sums) + 1, []
    draws, at_once = min(MOST_DRAWS, max(FEWEST_DRAWS, NUMBERS // width)), max(1, NUMBERS // width)
    for first in range(0, draws, at_once):
        positions = np.arange(first * width, min(first + at_once, draws) * width, dtype=np.uint64)
        uniform = ((mix(positions, key("interval")) >> np.uint64(12)) + 0.5) * 2.0**-52
        weights = -np.log(uniform).reshape(-1, width)
        totals.append([(weights[:, 1:] * sums).sum(1), (weights[:, 1:] * sizes).sum(1), weights[:, 0] * added_size])
    total, size, added = np.concatenate(totals, axis=1)
    low, high = (
        np.quantile((total + added * end) / (size + added), at) for end, at in zip(ends, (0.025, 0.975), strict=True)
    )
    return {"mean": mean, "low": min(float(low), mean), "high": max(float(high), mean)}


def sign_of(difference: Change) -> int:
    """Returns 1 if a later model's figure is higher by more than noise, -1 if it is lower, and else 0."""
    if difference["prompts"] < FEWEST_ROWS or difference["low"] <= 0 <= difference["high"]:
        return 0
    return 1 if difference["low"] > 0 else -1


def gain_of(difference: Change, better: Better | None) -> int:
    """Returns 1 if a later model is better by more than noise, -1 if it is worse, and 0 if that isn't known."""
    return sign_of(difference) * {"higher": 1, "lower": -1, None: 0}[better]


def has_too_few_rows(difference: Change) -> bool:
    """Returns whether some rows have changed, but too few were scored for any verdict."""
    return bool(difference["changed"]) and difference["prompts"] < FEWEST_ROWS


def with_interval(difference: Change) -> str:
    """Returns such as "+0.1200 (95% interval +0.0500 to +0.1900)"."""
    return "{mean:+.4f} (95% interval {low:+.4f} to {high:+.4f})".format_map(difference)


def verdict(difference: Change, better: Better | None) -> str:
    """Returns in words how a later model compares with an earlier."""
    if not difference["changed"]:
        return "the same on every row"
    if has_too_few_rows(difference):
        return "too few rows to tell from noise"
    if not (sign := sign_of(difference)):
        return "within noise"
    words = {1: "better", -1: "worse", 0: "higher" if sign > 0 else "lower"}
    return f"{words[gain_of(difference, better)]}, by more than noise"


def describe(difference: Change, better: Better | None) -> str:
    """Returns a difference such as "+0.1200 (95% interval +0.0500 to +0.1900): better, by more than noise"."""
    return f"{with_interval(difference)}: {verdict(difference, better)}"
