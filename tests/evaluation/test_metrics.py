"""The built-in metrics of texts: by example, against independent implementations, and on changed values."""

import json
import os
import random
import re
import string
import time
from collections import Counter
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import pytest
import sacrebleu

from truetune.evaluation.scoring import metrics
from truetune.evaluation.scoring.attempt import Attempt
from truetune.evaluation.scoring.metrics import first_fault, score_with

# ruff: noqa: RUF001


def score(metric, answer, reference):
    return score_with(metric, Attempt("a", "", answer, reference))


def fault(metric, reference):
    return first_fault(metric, [Attempt("r7", "", reference, reference)])


def public(*path):
    if "TRUETUNE_TEST_DATA" not in os.environ:
        pytest.skip("needs TRUETUNE_TEST_DATA")
    with Path(os.environ["TRUETUNE_TEST_DATA"], *path).open() as lines:
        return list(map(json.loads, lines))


SPELLINGS = {
    "1000": [
        "2 and 3 make 1,000.",
        "#### 1000",
        "1 000",
        "1'000",
        r"1,\!000",
        "10^3",
        "$1k",
        "1 thousand",
        "１，０００",
    ],
    "0.5": ["$0.50", ".5", "It is 1/2.", "½", r"\dfrac{1}{2}", r"\frac12", "50%", r"50\%", "٠٫٥", "2分の1", "2^{-1}"],
    "-5": ["it is -$5", "$-5$", "−5", "x = - 5", "negative 5", "-5°C", "答案是-5", "负5", "- 5", "**-5**", "is:-5"],
    "2.5": ["2 1/2", "2½", r"2\frac{1}{2}", "2 and 1/2 cups", "2 and a half", "5 out of 2", "5/2 or 2.5"],
    "-0.75": [r"-\frac{3}{4}", r"\frac{-3}{4}", "-3/4", r"$- \frac{3}{4}$"],
    "42000": [
        r"42{,}000",
        r"$42\,000$",
        "4.2e4",
        r"4.2 \times 10^4",
        "4.2×10⁴",
        "4.2 x 10^{4}",
        "4万2千",
        "4만 2천",
        "₹42,000",
    ],
    "1200000": ["12,00,000", "$1.2 million", "$1.2M", "12 lakh", "120万"],
    "24": [
        *(r"\boxed{24 \text{ m}^2}", "24 cm²", "24 m/s^2", r"24\,\mathrm{m\,s^{-1}}", "24 kg of CO2", r"24^\circ"),
        *(r"\boxed{24} in 3 days", "২৪", "答えは２４個です。", "3 * 8 = 24", "x = 24", "(24)", "<answer>24</answer>"),
        *("Steps:\n- 24 eggs", "$24/hour", "the 24th", "a 24-year plan", "On day 2, 24 remain", "$24 a day", "24km"),
        *("from 3 to 24", "`24`", r"\(24\)", "Answer:24", "*24*", "+24", "24 (two dozen)", "Rs. 24", "它是24。"),
        *("3 x 8 = 24", "So:\n* 24 eggs", "Total: **24**", "The answer is 24!", "24 - that's all", "24 I think"),
    ],
}
PARTS = [
    *(r"2\sqrt{3}", r"3\pi", "3π", "x^2+1", "x^2", "(1, 2)", "[0, 1)", r"(3, \infty)", r"\{1, 2\}", "1, 2", "1,2,3"),
    *("3-4", "3 + 4", "It is 7 - 4", "10 minus 4", "2x", "3 + 2i", "y = 2x + 3", "2x + y = 5", "x > 5", r"\sqrt2"),
    *("sqrt(2)", "√2", r"\frac{\pi}{2}", r"\frac{1}{x}", "1/x", "3:30", "1.2.3", "3,5", "2024-01-05", "1/2/2024"),
    *("52_8", r"0.\overline{3}", "3 or 4", "3 to 4", r"\pm 3", "f(3)", "1/0", "9^9^9", "1e99999", "none", "2^x"),
    *("2k", "5K", "-(3)"),
    *("2 hours 30 minutes", r"\boxed{1, 2}", r"\boxed{12", "With 4 sides it is x^2", r"\frac{1}{2^3}", "3 squared"),
    *(r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", "It is (1, -2).", "x - 1", "x-1", r"\log_2 8", "2(x)", "|-3|", "5!"),
    *("The roots are 1, 2, 3", "2^{1/2}", "e^2", r"\sin 30", "The ratio is 3 : 4", "1/2x", "x=1, y=2", "(a, 2)"),
]


@pytest.mark.parametrize("value", SPELLINGS)
def test_each_spelling_of_a_number(value):
    assert [text for text in SPELLINGS[value] if not score("number", text, value) * score("number", value, text)] == []
    others = {str(n) for n in range(-5, 13)} - {value}
    assert [(text, n) for text in SPELLINGS[value] for n in others if score("number", text, n)] == []


def test_a_part_of_something_is_no_number():
    assert [text for text in PARTS if "math compares" not in (fault("number", text) or "")] == []
    assert [(text, n) for text in PARTS for n in re.findall(r"\d+", text) if score("number", text, n)] == []


@pytest.mark.parametrize(
    ("metric", "answer", "reference", "expected"),
    [
        ("exact_match", " Yes\n", "Yes", 1),
        ("exact_match", "yes", "Yes", 0),
        ("exact_match", "cafe\u0301\r\nau lait", "café\nau lait", 1),
        ("exact_match", "2²", "22", 0),
        ("number", "50%", "50", 1),
        ("number", "0.5%", "50%", 0),
        ("number", "0.333", "1/3", 0),
        ("number", "5 km", "5 metres", 0),
        ("number", "5 km", "5 kilometres", 1),
        ("number", "5 cm^3", "5 cm^2", 0),
        ("number", "5 cents", "$5", 0),
        ("number", "3 million", "3", 0),
        ("math", r"So it is $\boxed{\sqrt{12}}$.", r"2\sqrt{3}", 1),
        ("math", r"2\sqrt{3}", "2", 0),
        ("math", r"The answer is 2\sqrt{3}.", "2", 0),
        ("math", r"The answer is 2\sqrt{3}.", r"\sqrt{12}", 1),
        ("math", "The answer is $1 + x^2$.", "x^2+1", 1),
        ("math", "The plane is 5x - 7y + 4 = 0.", "5x - 7y + 4 = 0", 1),
        ("math", "The answer is p - q.", "p - q", 1),
        ("math", "(2, 1)", "(1, 2)", 0),
        ("math", "[0, 1]", "[0, 1)", 0),
        ("math", "She pays $5 and then $1,200 more.", "2 + 3 = 5\n#### 1200", 1),
        ("math", "答えは４８個です。", "48", 1),
        ("math", "2e-3", "0.002", 1),
        ("math", "0.0000001", "0.0000002", 0),
        ("math", r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}", 0),
        ("math", "0.333333", r"\frac13", 1),
        ("math", r"\boxed{\infty}", r"\infty", 1),
        ("math", r"50\%", "0.5", 1),
        ("math", r"$2$, so \boxed{2", "2", 0),
        ("math", "", "0", 0),
        ("f1", "The cat, the cat sat!", "a cat ran", 2 * 1 / (3 + 2)),
        ("f1", "", "A", 0),
        ("f1", "", "", 0),
        ("f1", "The", "A", 0),
        ("f1", "(a)", "A", 1),
        ("f1", "vitamin", "vitamin A", 2 / 3),
        ("f1", "-", "+", 0),
        ("f1", "+", "+", 1),
        ("f1", "25", "2.5", 0),
        ("f1", "3", "-3", 0),
        ("f1", "5", ".5", 0),
        ("f1", "34", "3/4", 0),
        ("f1", "22", "2²", 0),
        ("f1", "C", "C++", 0),
        ("f1", "$1,000.", "１０００", 1),
        ("f1", "商店在八点开门。", "商店八点开门", 2 * 6 / (7 + 6)),
        ("f1", "气温是-3度", "气温是3度", 4 / 5),
        ("f1", "コーヒーです", "ｺｰﾋｰ", 2 * 4 / (6 + 4)),
        ("f1", "กินข้าว", "กินข้าวแล้ว", 2 * 5 / (5 + 8)),
        ("f1", "PDF、CSV", "csv pdf", 1),
        ("f1", "CAFE\u0301 STRASSE", "café straße", 1),
        ("f1", "किताब", "कातिब", 0),
        ("chrf", "a red cat", "the red cats", sacrebleu.corpus_chrf(["a red cat"], [["the red cats"]]).score / 100),
        ("chrf", "\u1112\u1161\u11ab", "한", 1),
        ("valid_json", " null ", "x", 1),
        ("valid_json", "NaN", "x", 0),
        ("valid_json", "[" * 100_000, "x", 0),
        ("valid_json", "```json\n[1]\n```", "x", 1),
        ("valid_json", "```json\n[1,]\n```", "x", 0),
        ("valid_json", "```json\n[1]", "x", 0),
        ("json", '{"b": 1.0, "a": []}', '{"a":[],"b":1}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '{"a": 1} and', '{"a": 1}', 0),
        ("json", 'Here:\r\n```JSON\r\n{"a": "```"}\r\n```\r\nDone.', '{"a": "```"}', 1),
        ("json", "```sh\nls\n```\n~~~\n[1]\n~~~", "```json [1]```", 1),
        ("json", "```\n[1]\n```\nNo:\n```\n[2]\n```", "[1]", 0),
        ("json", '{"e\u0301": "e\u0301"}', '{"é": "é"}', 1),
        ("json", "0.10000000000000000001", "0.1", 0),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_built_in_metrics(metric, answer, reference, expected):
    assert score(metric, answer, reference) == pytest.approx(expected)


def test_a_hedge_a_part_or_another_unit_is_no_answer():
    wrong = [("17 and 18", "18"), ("2 hours 30 minutes", "30"), ("It takes 5 minutes", "5 hours"), ("2", "2ab")]
    wrong += [(r"\boxed{17} or \boxed{18}", "18"), (r"\boxed{5}", "5t")]
    right = [("90°", "90"), ("$18/day", "18"), (r"\boxed{1.5\text{ million}}", "1500000")]
    right += [(r"\boxed{18}. Put it in \boxed{}.", "18")]
    for compare in (metrics.number, metrics.same_expression):
        assert [pair for pair in wrong + right if compare(*pair)] == right
    assert metrics.same_expression("2ba", "2ab")
    assert (metrics.f1("O+", "O-"), metrics.f1("1990\N{EN DASH}1995", "1990-1995")) == (0, 1)
    assert metrics.same_json("```json\n[1]\n```\nRun it:\n```\nls\n```", "[1]")


@pytest.mark.parametrize("reference", ["The capital of France", r"\frac{1}{", "", "Paris"])
def test_math_refuses_what_it_cannot_parse(reference):
    assert 'math-verify can parse, but the reference of the row "r7"' in fault("math", reference)


@pytest.mark.parametrize("metric", ["number", "f1", "json"])
def test_the_time_is_linear(metric):
    pieces = ["1", "1,", "1,11", "111 ", " ", "1/", "1^", r"\frac{", r"\boxed{", r"\text{", "(", "-", "a", "²", "1万"]
    for piece in [*pieces, "```x", "<<", "a "]:
        started = time.process_time()
        assert score(metric, "1" + piece * (20_000 // len(piece)) + "1", "7") == 0
        assert time.process_time() - started < 0.5, piece


FORMS = [
    ("{0}/{1}", lambda a, b: Fraction(a, b)),
    (r"\frac{{{0}}}{{{1}}}", lambda a, b: Fraction(a, b)),
    (r"-\dfrac{{{0}}}{{{1}}}", lambda a, b: -Fraction(a, b)),
    (r"{0}\frac{{1}}{{{1}}}", lambda a, b: a + Fraction(1, b)),
    ("{0}{{,}}{1:03}", lambda a, b: 1000 * a + b),
    (r"{0}\,{1:03}", lambda a, b: 1000 * a + b),
    ("{0}.{1:02}", lambda a, b: a + Fraction(b, 100)),
    ("{0}e-{1}", lambda a, b: Fraction(a, 10**b)),
    (r"{0} \times 10^{{{1}}}", lambda a, b: a * 10**b),
    (r"{0}.{1:02} \text{{ cm}}^2", lambda a, b: a + Fraction(b, 100)),
]


@pytest.mark.parametrize(("metric", "rounds"), [("number", 40), ("math", 2)])
def test_changing_a_value_changes_its_score(metric, rounds):
    rng = random.Random(0)
    for form, value in FORMS * rounds:
        a, b, zero = rng.randint(1, 99), rng.randint(2, 30), ord(rng.choice("0０٠०০๐"))
        right = Fraction(value(a, b))
        for pair, expected in [((a, b), 1), ((a + 1, b), 0), ((a, b + 1), 0)]:
            text = form.format(*pair).translate({ord("0") + n: zero + n for n in range(10)})
            answer = rng.choice(["%s", "After 2 tries it is $%s$.", r"\boxed{%s}"]) % text
            assert score(metric, answer, f"{right.numerator}/{right.denominator}") == expected, answer


@pytest.mark.parametrize("metric", ["exact_match", "f1", "chrf", "json"])
def test_changing_a_character_lowers_the_score(metric):
    rng = random.Random(0)
    for letters in ["bcdfg", "12345", "山川田木水", "กขคงจ", "абвгд"] * 20:
        *kept, old, new = rng.sample(letters, 5)
        at = rng.randrange(4)
        right, wrong = (json.dumps("".join([*kept[:at], x, *kept[at:]]), ensure_ascii=False) for x in (old, new))
        assert score(metric, wrong, right) < score(metric, right, right) == 1


def test_number_agrees_with_gsm8k():
    solutions = [row["answer"] for row in public("gsm8k", "test.jsonl")]
    values = [int(each.rpartition("####")[2].replace(",", "")) for each in solutions]
    for index, solution in enumerate(solutions):
        assert score("number", f"So she has {values[index]:,} left.", solution) == 1
        assert score("number", solutions[index - 1], solution) == (values[index - 1] == values[index])


def test_math_and_number_agree_with_math_verify():
    from math_verify import parse, verify

    numbers = ["0.75", r"\frac34", r"\frac{6}{8}", "-3", r"1\frac{1}{2}", "1.5", "1,000", "10^3"]
    expressions = [r"\sqrt{8}", r"2\sqrt2", "(x+1)^2", "x^2+2x+1", "(1, 2)", r"\{2, 1\}"]
    for metric, texts in [("number", numbers), ("math", numbers[:3] + expressions)]:
        for answer, reference in [(rf"So $\boxed{{{one}}}$.", other) for one in texts for other in texts]:
            assert score(metric, answer, reference) == verify(parse(f"${reference}$"), parse(answer))


def squad_f1(answer, reference):
    """SQuAD's rules: lower case, then no ASCII punctuation, then no articles, and the F1 of what is left."""
    bare = [text.lower().translate(str.maketrans("", "", string.punctuation)) for text in (answer, reference)]
    given, right = (re.sub(r"\b(a|an|the)\b", " ", text).split() for text in bare)
    shared = sum((Counter(given) & Counter(right)).values())
    return 2 / (len(given) / shared + len(right) / shared) if shared else 0


def test_f1_agrees_with_squads_rules_where_they_are_sane():
    """They aren't for punctuation within a number, for an article before no word, or beyond ASCII."""
    unsound = re.compile(r"[^\x00-\x7f]|[^\w\s]\d|\b(a|an|the)\b(?! +\w)|[^\w\s](a|an|the)\b", re.IGNORECASE)
    texts = [row["question"] for row in public("gsm8k", "test.jsonl") if not unsound.search(row["question"])]
    assert len(texts) > 500
    for answer, reference in pairwise(texts):
        assert score("f1", answer, reference) == pytest.approx(squad_f1(answer, reference)), (answer, reference)
