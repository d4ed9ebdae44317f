"""The built-in metrics."""

import pytest
import sacrebleu

from truetune.evaluation.scoring.attempt import Attempt
from truetune.evaluation.scoring.metrics import score_with


@pytest.mark.parametrize(
    ("metric", "answer", "reference", "expected"),
    [
        ("exact_match", " Yes\n", "Yes", 1),
        ("exact_match", "yes", "Yes", 0),
        ("number", "2 and 3 make 1,000.", "#### 1000", 1),
        ("number", "$0.50", ".5", 1),
        ("number", "it is -$5", "-5.0", 1),
        ("number", "5", "-5", 0),
        ("number", "pages 3-4", "4", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "none", "0", 0),
        ("f1", "The cat, the cat sat!", "a cat ran", 2 * 1 / (3 + 2)),
        ("f1", "", "word", 0),
        ("chrf", "a red cat", "the red cats", sacrebleu.corpus_chrf(["a red cat"], [["the red cats"]]).score / 100),
        ("valid_json", " null ", "x", 1),
        ("valid_json", "NaN", "x", 0),
        ("valid_json", "[" * 100_000, "x", 0),
        ("json", '{"b": 1.0, "a": []}', '{"a":[],"b":1}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '{"a": 1} and', '{"a": 1}', 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_built_in_metrics(metric, answer, reference, expected):
    assert score_with(metric, Attempt("a", "", answer, reference)) == pytest.approx(expected)
