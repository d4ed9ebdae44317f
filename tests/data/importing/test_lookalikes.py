"""Files that look like one thing and mean another: each is read rightly, warned of or refused."""

import io
import json

import openpyxl
import pytest

from tests.chat_shapes import assistant, user
from tests.data.importing.files import NAMED, delimited, pairs

PAIR, CHAT = {"prompt": "q ", "completion": "a"}, [user("q"), assistant("a")]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": None}}}
NESTED = ("--prompt", "d.q", "--target", "d.a")


def labelled(*labels):
    return [PAIR | {"label": label} for label in labels]


def answering(content, **keys):
    return [{"messages": [user("q"), assistant(content, **keys)]}]


def sheet(cell):
    book = openpyxl.Workbook()
    for row in [("instruction", "input", "output"), ("a", cell, "b"), ("c", None, "d")]:
        book.active.append(row)
    book.save(sink := io.BytesIO())
    return sink.getvalue()


REFUSED = [
    ("a.jsonl", labelled(True, False, float("nan")), "--ignore label"),
    ("a.jsonl", labelled(5, False), "--ignore label"),
    ("a.jsonl", labelled("correct", "incorrect"), "--ignore label"),
    ("a.jsonl", [{"d": [{"q": "q", "a": "a", "label": False}]}], *NESTED, "--ignore label"),
    ("a.jsonl", [{"d": {"q": "q", "a": "a", "image": "x.png"}}], *NESTED, "--ignore image"),
    ("a.jsonl", [PAIR | {"weights": [0, 1]}], "--ignore weights"),
    ("a.jsonl", [PAIR | {"train": "[false,true]"}], "--ignore train"),
    ("a.jsonl", [PAIR | {"should_train": False}], "--ignore should_train"),
    ("a.jsonl", [PAIR | {"metadata": {"weight": 0}}], "--ignore weight"),
    ("a.jsonl", answering("a", metadata={"skip": True}), "--ignore metadata"),
    ("a.jsonl", answering("a", tool_calls=[CALL | {"weight": 0}]), "--ignore weight"),
    ("a.jsonl", answering("a", tool_calls=[CALL], function_call={"name": "g"}), "--ignore function_call"),
    ("a.jsonl", answering(["red", "green"]), "--literal"),
    ("a.jsonl", answering({"reasoning": "so", "answer": "B"}), "--literal"),
    ("a.jsonl", [{"messages": CHAT, "system": [{"type": "thinking", "thinking": "x"}]}], "isn't text"),
    ("a.csv", delimited([(repr(CHAT).replace("}, ", "}\n "),)], ("messages",)), "JSON Lines or Parquet"),
    ("a.tsv", 'q\ta\n1\t"open\n2\tmid\textra\n3\tend"\n', "--no-quoting"),
    ("a.tsv", '"q"\ta\n"1\t2\n3"\t4\n', "--no-quoting"),
    ("a.txt", "q\ta\n" + ("w " * 6000 + "\ta\n") * 3, "--format tsv"),
    ("a.txt", 'q\ta\n"open\t1\n2\t3\n', "--format tsv"),
    ("a.txt", "Question?,Answer (short)\nq,a\nr,b\n", "--format csv"),
    ("a.xlsx", sheet("=1+1"), "B2 is a formula with no saved result"),
]
WARNED = [
    ("a.jsonl", [{"prompt": CHAT[:1], "completion": [assistant("", tool_calls=[CALL])]}], "--nulls drop"),
    ("a.jsonl", [PAIR], "--system", "persona", 'no column "persona"'),
    ("a.tsv", 'q\ta\tb\n1\t"open\n2\tmid\n3"\tx\n', *NAMED, "--no-quoting"),
]


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[-1])
def test_refused(run, case):
    assert case[-1] in run(*case[:-1]).refusal()


@pytest.mark.parametrize("case", WARNED, ids=lambda case: case[-1])
def test_warned_of(run, case):
    outcome = run(*case[:-1])
    assert outcome.returncode == 0 and case[-1] in outcome.stderr


@pytest.mark.parametrize(
    "records",
    [
        labelled("yes", "no", "maybe"),
        [PAIR | {"contents": "toc", "mask": "N95", "metadata": {"weight": 70, "image": "x.png"}}],
        [PAIR | {"completion": json.dumps({"model": "m", "messages": CHAT})}],
        [PAIR | {"completion": json.dumps(CHAT[1] | {"temperature": "hot"})}],
        [PAIR | {"completion": json.dumps([{"from": "user", "value": "10 ETH", "to": "bob"}])}],
    ],
)
def test_ordinary_pairs_stay_as_they_are(imported, records):
    assert pairs(imported("a.jsonl", records)) == [(each["prompt"], each["completion"]) for each in records]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": '[{"role": "prompter", "text": "q"}]', "completion": '[{"role": "bot", "text": "a"}]'},
        {"conversations": [{"messages": CHAT}]},
        {"messages": CHAT, "metadata": {"label": True}},
    ],
)
def test_conversations_are_found(imported, record):
    assert [row["messages"] for row in imported("a.json", [record])] == [CHAT]


def test_a_tools_result_keeps_its_json(imported):
    documents, value = [{"text": "a", "title": "A"}, {"text": "b", "title": "B"}], {"TempC": 4, "json": None}
    results = [{"role": "tool", "content": documents}, user([{"toolResult": {"content": [{"json": value}]}}])]
    [row] = imported("a.jsonl", [{"messages": [user("q"), assistant("", tool_calls=[CALL] * 2), *results, CHAT[1]]}])
    assert [json.loads(each["content"]) for each in row["messages"][2:4]] == [documents, value]


def test_a_pair_that_becomes_a_conversation_keeps_its_tools_and_its_own_system_column(imported):
    records = [PAIR | {"s": "Be kind.", "tools": [{"name": "f"}]}, PAIR | {"tools": "a hammer"}]
    first, second = imported("a.jsonl", records, "--system", "s")
    assert (first["messages"][0]["content"], first["tools"][0]["function"]) == ("Be kind.", {"name": "f"})
    assert len(second["messages"]) == 2 and "tools" not in second


def test_one_line_of_objects_is_one_row(imported):
    record = {"q": {"x": 1, "y": 2}, "a": {"x": 3, "y": 4}}
    assert pairs(imported("a.jsonl", [record], *NAMED)) == [(json.dumps(record["q"]), json.dumps(record["a"]))]


def test_long_prose_may_leave_a_quote_open(imported):
    text = '"It began\n' + ("word " * 1000 + "\n") * 40
    assert [row["text"] for row in imported("a.txt", text)] == [text]
