"""Intervals, against exact ones and by how often they cover the truth."""

import functools
import math
import statistics

import numpy as np
import pytest
from scipy import stats

from truetune.evaluation.intervals import change, interval, verdict

RATES = [0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98]


def covers(found, truth):
    return found["low"] <= truth <= found["high"]


@pytest.mark.parametrize("rows", [10, 16, 34])
def test_right_and_wrong_answers_get_the_exact_interval_which_covers_at_every_rate(rows):
    found = [interval([1] * right + [0] * (rows - right)) for right in range(rows + 1)]
    for right, each in enumerate(found):
        exact = stats.binomtest(right, rows).proportion_ci(method="exact")
        assert each == pytest.approx({"mean": right / rows, "low": exact.low, "high": exact.high}, abs=0.01)
    for rate in np.arange(0.02, 0.981, 0.005):
        assert sum(stats.binom.pmf(right, rows, rate) for right, x in enumerate(found) if covers(x, rate)) >= 0.94


@pytest.mark.parametrize("rows", [10, 24])
def test_a_pairs_difference_is_covered_at_every_two_rates(rows):
    @functools.cache
    def found(gained, lost):
        rest = [0] * (rows - gained - lost)
        return change([0] * gained + [1] * lost + rest, [1] * gained + [0] * lost + rest)

    draw = np.random.default_rng(0)
    for one in RATES:
        for other in RATES:
            for shares_luck in (False, True):
                luck = draw.random((2, 400, rows))
                before, after = luck[0] < one, luck[0 if shares_luck else 1] < other
                counts = zip((after & ~before).sum(1).tolist(), (before & ~after).sum(1).tolist(), strict=True)
                assert statistics.mean(covers(found(*each), other - one) for each in counts) >= 0.93


@pytest.mark.parametrize("kind", ["skewed shares", "unbounded", "shared prompts"])
def test_other_scores_are_covered_too(kind):
    draw = np.random.default_rng(0)

    def covered():
        if kind == "skewed shares":
            return covers(interval(draw.beta(0.2, 3.8, 10).tolist()), 0.05)
        if kind == "unbounded":
            return covers(interval(draw.normal(7, 3, 10).tolist()), 7)
        prompts = np.repeat(np.arange(12), draw.integers(1, 9, 12))
        return covers(interval((draw.random(12) < 0.3)[prompts].tolist(), prompts.tolist()), 0.3)

    assert statistics.mean(covered() for _ in range(200)) >= 0.93


def test_repeating_rows_adds_no_certainty_and_their_order_does_not_show():
    scores = [1, 0, 1, 1, 0.5, 1, 0, 1, 1, 1]
    assert interval(scores * 8, list(range(10)) * 8) == pytest.approx(interval(scores))
    assert interval(scores[::-1]) == interval(scores)
    assert interval([*scores, None]) == interval(scores) and interval([None]) is None
    assert verdict(change([0] * 12, [1] * 12, list(range(6)) * 2), "higher") == "too few rows to tell from noise"


def test_a_score_that_never_varied_is_not_certain():
    assert interval([2.0] * 12) == pytest.approx({"mean": 2, "low": 2 * 0.025 ** (1 / 12), "high": 2}, abs=0.02)


def test_on_many_rows_it_is_about_two_standard_errors():
    values = np.random.default_rng(0).normal(0.3, 1, 2000).tolist()
    mean, error = statistics.mean(values), statistics.stdev(values) / math.sqrt(2000)
    expected = {"mean": mean, "low": mean - 1.96 * error, "high": mean + 1.96 * error}
    assert interval(values) == pytest.approx(expected, abs=error / 4)


@pytest.mark.parametrize(
    ("gained", "lost", "rows", "better", "words"),
    [
        (30, 5, 35, "higher", "better, by more than noise"),
        (30, 5, 35, "lower", "worse, by more than noise"),
        (30, 5, 35, None, "higher, by more than noise"),
        (18, 17, 35, "higher", "within noise"),
        (1, 0, 34, "higher", "within noise"),
        (5, 0, 34, "higher", "within noise"),  # the sign test gives 0.0625,
        (6, 0, 34, "higher", "better, by more than noise"),  # and here 0.031
        (3, 0, 3, "higher", "too few rows to tell from noise"),
        (0, 0, 30, "higher", "the same on every row"),
    ],
)
def test_verdicts(gained, lost, rows, better, words):
    rest = [0] * (rows - gained - lost)
    assert verdict(change([0] * gained + [1] * lost + rest, [1] * gained + [0] * lost + rest), better) == words


def test_one_rows_fall_in_loss_is_no_gain():
    assert verdict(change([9.0] + [2.0] * 33, [0.5] + [1.999] * 33, tokens=[1] * 34), "lower") == "within noise"
