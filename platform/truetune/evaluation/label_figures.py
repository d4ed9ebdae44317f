"""A classifier's macro F1 and calibration error. They are no means over rows, so their intervals are a bootstrap's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truetune.data.randomness import key, mix
from truetune.evaluation.intervals import Change, Interval

NAMES = ("macro_f1", "calibration_error")
BINS = 10  # of equal width, by the probability of the label that the model gives
DRAWS = 1000
Rows = Sequence[Mapping[str, Any]]  # scored rows


def has_labels(rows: Rows) -> bool:
    """Returns whether the rows are a classifier's answers, each with a right label to compare it with."""
    return bool(rows) and all("probability" in row and row["reference"] is not None for row in rows)


def label_figures(rows: Rows) -> dict[str, float]:
    return dict(zip(NAMES, _figures(rows, 0)[0].tolist(), strict=True)) if has_labels(rows) else {}


def label_intervals(rows: Rows) -> dict[str, Interval]:
    return _intervals(_figures(rows, DRAWS)) if has_labels(rows) else {}


def label_changes(before: Rows, after: Rows) -> dict[str, Change]:
    """Returns how the figures differ between two classifiers' answers to the same rows."""
    if not (has_labels(before) and has_labels(after)):
        return {}
    changed = sum(
        (x["answer"], x["probability"]) != (y["answer"], y["probability"]) for x, y in zip(before, after, strict=True)
    )
    found, prompts = _intervals(_figures(after, DRAWS) - _figures(before, DRAWS)), len({row["group"] for row in after})
    return {name: Change(**each, rows=len(after), changed=changed, prompts=prompts) for name, each in found.items()}


def _intervals(figures: np.ndarray) -> dict[str, Interval]:
    lows, highs = np.quantile(figures[1:], [0.025, 0.975], axis=0).tolist()
    ends = zip(NAMES, figures[0].tolist(), lows, highs, strict=True)
    return {name: Interval(mean=value, low=min(low, value), high=max(high, value)) for name, value, low, high in ends}


def _figures(rows: Rows, draws: int) -> np.ndarray:
    """Returns figures[1 + draws, 2]: those of the rows as they are, and then under random weights on their prompts."""
    texts = [row[name].strip() for name in ("reference", "answer") for row in rows]
    labels, numbers = np.unique(texts, return_inverse=True)
    right, given = numbers.reshape(2, -1)
    probability = np.array([row["probability"] for row in rows])
    bins, hits = np.minimum(probability * BINS, BINS - 1).astype(int), right == given
    prompts = np.array([key(row["group"]) for row in rows], np.uint64)
    found = []
    for draw in range(1 + draws):
        uniform = ((mix(prompts, key("labels", draw)) >> np.uint64(12)) + 0.5) * 2.0**-52
        weights = -np.log(uniform) if draw else np.ones(len(rows))
        sizes = np.bincount(right, weights, len(labels)) + np.bincount(given, weights, len(labels))
        f1 = 2 * np.bincount(right, weights * hits, len(labels)) / sizes
        found.append([f1.mean(), np.abs(np.bincount(bins, weights * (hits - probability))).sum() / weights.sum()])
    return np.array(found)
