"""What belongs to a prompt is taken, or the row is refused."""

import json

import pytest

from tests.chat_shapes import TOOLS, assistant, user
from tests.data.importing.files import NAMED, pairs

SYSTEM = {"role": "system", "content": "Be brief."}
REQUEST = {"model": "m", "messages": [user("q")], "tools": TOOLS, "system": "Be brief."}
PAIR = {"q": "q: ", "a": "a"}
CONTEXT = {"system": "Be brief.", "history": [["x", "y"]]}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("request_", "prompt"),
    [
        (REQUEST, "input.messages"),
        (REQUEST, "input"),
        (json.dumps(REQUEST), "input.messages"),
        (json.dumps(REQUEST), "input"),
        ({"contents": [user("q")], "config": {"system_instruction": "Be brief.", "tools": TOOLS}}, "input"),
        ({"model": "m", "input": "q", "instructions": "Be brief.", "tools": TOOLS}, "input"),
        ({"input": [user("q")], "instructions": "Be brief.", "tools": TOOLS}, "input"),
        ([SYSTEM, user("q"), *({"role": "tool", "content": tool} for tool in TOOLS)], "input"),
    ],
)
def test_a_traced_request_keeps_its_tools_and_system_prompt(imported, request_, prompt):
    [row] = imported(
        "a.jsonl", [{"input": request_, "output": "a"}], "--prompt", prompt, "--target", "output", "--chat"
    )
    assert (row["messages"], row["tools"]) == ([SYSTEM, user("q"), assistant("a")], TOOLS)


def test_nested_conversations_and_prompts_keep_them_too_unless_ignored(imported):
    records = [{"body": REQUEST | {"messages": [user("q"), assistant("a")]}}]
    [row] = imported("a.jsonl", records, "--messages", "body.messages")
    assert (row["messages"][0], row["tools"]) == (SYSTEM, TOOLS)
    [row] = imported("a.jsonl", [{"body": REQUEST}], "--prompt", "body.messages", "--ignore", "tools")
    assert row["prompt"] == [SYSTEM, user("q")] and "tools" not in row


def test_a_whole_response_is_not_learned_as_text(run, imported):
    message = assistant("a", additional_kwargs={"tool_calls": [CALL]})
    records = [{"in": [user("q")], "out": json.dumps({"id": "r", "choices": [{"message": message}]})}]
    assert '"out.choices.message"' in run("a.jsonl", records, "--prompt", "in", "--target", "out").refusal()
    [row] = imported("a.jsonl", records, "--prompt", "in", "--target", "out.choices.message")
    assert row["messages"][1] == assistant("a", tool_calls=[CALL])


def test_named_columns_take_a_system_prompt_and_a_history(run, imported):
    before, sides = [SYSTEM, user("x")], ("--prompt", "q", "--chosen", "a", "--rejected", "b")
    records = [PAIR | CONTEXT | {"b": "b"}]
    assert all("Pass --chat" in run("a.jsonl", records, *flags).refusal() for flags in (NAMED, sides))
    assert imported("a.jsonl", records, *sides, "--chat")[0]["prompt"] == [*before, assistant("y"), user("q: ")]
    [row] = imported("a.jsonl", records, *NAMED, "--chat")
    assert row["messages"] == [*before, assistant("y", weight=0), user("q: "), assistant("a")]


def test_columns_that_are_only_named_so_or_are_in_the_template(imported):
    assert len(imported("a.jsonl", [PAIR | {"system": "linux", "history": "Asthma.", "tools": "a saw"}], *NAMED)) == 1
    rows = imported("a.jsonl", [PAIR | {"system": "Be brief."}], "--prompt", "{system} {q}", "--target", "a")
    assert pairs(rows) == [("Be brief. q: ", "a")]


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ({"file_name": "scans/A 1.PNG"}, "file_name"),
        ({"link": "https://example.com/a.jpg?size=2"}, "link"),
        ({"blob": "data:audio/wav;base64,UklGR"}, "blob"),
        ({"attachments": [{"path": "call.mp3"}]}, "path"),
        ({"pages": '["1.png", "2.png"]'}, "pages"),
        ({"extra": {"call": {"tools": TOOLS}}}, "tools"),
        ({"context": "The shop opens at nine."}, "context"),
    ],
)
def test_input_that_cannot_be_taken_is_refused_until_it_is_ignored(run, imported, extra, name):
    records = [{"prompt": "q: ", "completion": "a"} | extra]
    assert f"--ignore {name}." in run("a.jsonl", records).refusal()
    assert pairs(imported("a.jsonl", records, "--ignore", name)) == [("q: ", "a")]


def test_an_instructions_input_is_not_left_out(run, imported):
    records = [{"instruction": "Sort.", "instances": [{"input": "b a", "output": "a b"}]}]
    target = ("--target", "instances.output")
    assert "{instances.input}" in run("a.jsonl", records, "--prompt", "instruction", *target).refusal()
    rows = imported("a.jsonl", records, "--prompt", "{instruction} {instances.input}: ", *target)
    assert pairs(rows) == [("Sort. b a: ", "a b")]


@pytest.mark.parametrize(
    "result",
    [
        {"role": "f", "content": "4", "tool_call_id": "c"},
        user([{"type": "tool_call_response", "id": "c", "name": "f", "result": "4"}]),
    ],
)
def test_traced_results_of_tools(imported, result):
    [row] = imported("a.jsonl", [{"messages": [user("q"), assistant("", tool_calls=[CALL]), result, assistant("a")]}])
    assert row["messages"][2] == {"role": "tool", "content": "4", "name": "f", "tool_call_id": "c"}
