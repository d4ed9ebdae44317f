"""Answers that people rejected aren't learned, and columns that only look like feedback change nothing."""

import shlex

import pytest

from tests.chat_shapes import assistant, user
from tests.data.importing.files import NAMED, pairs, read

STUDIO = ("--prompt", "data.q", "--target", "annotations.result.value.text.0")


def rated(*extras):
    return [{"q": "q: ", "a": f"a{n}"} | extra for n, extra in enumerate(extras)]


def column(name, *values):
    return [{name: value} for value in values]


def advised(refusal):
    """Returns the --ignore flag that a refusal names."""
    return "--ignore", shlex.split(refusal.split("--ignore ")[1].split(". To leave out")[0])[0]


def annotation(text, *others, **keys):
    return {"result": [{"from_name": "answer", "value": {"text": [text]}}, *others], "was_cancelled": False} | keys


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        column("thumbs", "up", "down"),
        column("Column 7", "Good", "BAD"),
        column("note", "looks fine", "👎🏽"),
        column("userFeedback", "positive", "negative"),
        column("Was this helpful?", "Yes", "No"),
        column("is_correct", True, False),
        column("thumbs_down", 0, 1),
        column("rejected", False, True),
        column("review_status", "needs a second look", "rejected"),
        column("rating", 5, 2),
        column("score", 1, 0),
        column("is_negative_feedback", False, True),
        column("feedback", {"sentiment": "positive"}, {"sentiment": "negative"}),
        column("qa_result", 1, 0),
        column("stars", "5/5", "1/5"),
        column("check", "pass", "FAIL"),
        column("data", {"rating": 1}, {"rating": -1}),
        column("metadata", '{"review": {"accepted": true}}', '{"review": {"accepted": false}}'),
        column("responses", [{"status": "submitted"}], [{"status": "discarded"}]),
        column("a.responses.status", ["submitted"], ["discarded"]),
        column("scores", *([{"name": "user-feedback", "value": n}, {"name": "toxicity", "value": 0}] for n in (1, 0))),
        column("feedback_stats", *({"correctness": {"n": 1, "avg": n, "stdev": 0}} for n in (1, 0))),
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_a_rejected_answer_is_refused_and_both_ways_on_work(run, imported, good, bad):
    records = rated(good, bad)
    refusal = run("a.jsonl", records, *NAMED).refusal()
    assert "line 2" in refusal and "a bad one" in refusal and "--skipped" in refusal
    assert pairs(imported("a.jsonl", records, *NAMED, "--skipped", "bad.jsonl")) == [("q: ", "a0")]
    assert len(imported("a.jsonl", records, *NAMED, *advised(refusal))) == 2


def test_columns_that_only_look_like_feedback(imported):
    columns = [
        column("direction", "up", "down", "up"),
        column("key", "left", "down", "up"),
        column("sentiment", "good", "bad", "negative"),
        column("order_status", "shipped", "cancelled", "lost"),
        column("credit_rating", 1, 5, 2),
        column("rating", 4, 5, 3),
        column("score", 0, 17, 1),
        column("correct", 0, 2, 3),
        column("needs_review", False, True, False),
        column("has_feedback", False, True, False),
        column("correct_answer", "no", "yes", "no"),
        column("status", "active", "down", "moved"),
        column("upvotes", 0, 1, 0),
        column("feedback_id", 0, 1, 2),
        column("feedback", "Nothing bad to say.", "", None),
        column("cancelled_annotations", 0, 1, 0),
        column("options", *[[{"text": "x", "correct": False}]] * 3),
        column("author", *[{"avatar": "me.png"}] * 3),
    ]
    extras = [{key: value for each in row for key, value in each.items()} for row in zip(*columns, strict=True)]
    assert len(imported("a.jsonl", rated(*extras), *NAMED)) == 3


def test_a_reviews_stars_are_not_about_the_answer(imported):
    records = [{"review": "r: ", "summary": "s", "stars": n} for n in (1, 5)]
    assert len(imported("a.jsonl", records, "--prompt", "review", "--target", "summary")) == 2


def test_low_ratings_are_found_in_a_sorted_file(run):
    records = rated(*column("rating", *[1] * 100, 5))
    assert "first rows were rated low" in run("a.jsonl", records, *NAMED, "--skipped", "bad").refusal()


def test_keeping_a_column_does_not_excuse_it(run, imported):
    records = rated({"thumbs": "down"})
    assert "--ignore thumbs" in run("a.jsonl", records, *NAMED, "--keep", "thumbs").refusal()
    [row] = imported("a.jsonl", records, *NAMED, "--keep", "thumbs", "--ignore", "thumbs")
    assert row["metadata"] == {"thumbs": "down"}


def test_label_studio_keeps_only_the_annotations_that_stand(imported):
    good, bad = ({"from_name": "quality", "value": {"choices": [word]}} for word in ("Good", "Bad"))
    annotations = [
        annotation("cancelled", was_cancelled=True),
        {"result": [], "was_cancelled": True},
        annotation("rated bad", bad),
        annotation("turned down", reviews=[{"accepted": False}]),
        annotation("stands", good, history=[{"action": "rejected"}]),
    ]
    rows = imported("a.jsonl", [{"data": {"q": "q: "}, "annotations": annotations}], *STUDIO, "--skipped", "bad")
    assert pairs(rows) == [("q: ", "stands")]
    causes = [line["cause"].split('"')[1].split(".")[-1] for line in read("bad")]
    assert causes == ["was_cancelled", "was_cancelled", "choices", "accepted"]


def test_an_answer_chosen_by_index_is_judged_alone(run, imported):
    records = [
        {"q": "q: ", "responses": [{"value": "x", "status": "discarded"}, {"value": "y", "status": "submitted"}]}
    ]
    assert "discarded" in run("a.jsonl", records, "--prompt", "q", "--target", "responses.0.value").refusal()
    assert pairs(imported("a.jsonl", records, "--prompt", "q", "--target", "responses.1.value")) == [("q: ", "y")]


def test_feedback_on_a_message(run, imported):
    def chat(rating, **keys):
        first = assistant("a", annotation={"rating": rating}, timestamp=1700000000, done=True, **keys)
        return [{"messages": [user("q"), first, user("r"), assistant("b")]}]

    assert "weight: 0" in run("a.jsonl", chat(-1)).refusal()
    assert imported("a.jsonl", chat(-1, weight=0))[0]["messages"][1] == assistant("a", weight=0)
    assert imported("a.jsonl", chat(1))[0]["messages"][1] == assistant("a")


def test_a_preference_pair_may_be_discarded_but_its_ratings_are_expected(run, imported):
    pair = {"prompt": "q: ", "chosen": "a", "rejected": "b", "rejected_rating": 1, "score_rejected": 1, "rating": 1}
    assert '"status"' in run("a.jsonl", [pair | {"status": "discarded"}]).refusal()
    assert len(imported("a.jsonl", [pair])) == 1


def test_ratings_that_begin_late_in_a_file_are_judged(run):
    for late in ([5, 1], [1, 5]):
        assert '"rating"' in run("a.jsonl", rated(*[{}] * 120, *column("rating", *late)), *NAMED).refusal()


def test_an_annotators_no_is_found_in_both_of_argillas_forms(run):
    for name, said in {"correct.responses": ["no"], "correct": [{"user_id": "u", "value": "no"}]}.items():
        assert "marks its answer as a bad one" in run("a.jsonl", rated({name: said}), *NAMED).refusal()


def test_a_classs_number_and_a_questions_options_are_no_verdicts(imported, run):
    rows = [{"q": f"q{n}", "a": "xy"[n % 2], "label": n % 2, "choices": ["right", "wrong"]} for n in range(8)]
    assert len(imported("a.jsonl", rows, *NAMED)) == 8
    rows[0]["a"] = "z"
    assert '"label": 0' in run("a.jsonl", rows, *NAMED, "--overwrite").refusal()


def test_a_questions_passage_is_not_dropped(run):
    rows = [{"question": "Who?", "context": "Ada wrote it.", "a": "Ada"}]
    assert "{context}" in run("a.jsonl", rows, "--prompt", "question", "--target", "a").refusal()
