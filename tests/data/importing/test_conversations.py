"""Importing other tools' conversations, and their marks for what isn't to be learned."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pytest

from tests.chat_shapes import assistant, user
from tests.data.importing.files import delimited, json_lines, parquet, read
from truetune.data.conversation import parse_conversation

SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}}
LAMP, ARGUMENTS, THOUGHT = {"name": "lamp", "description": "Lights it."}, {"room": "hall"}, "It is dark."
ASK, DONE, SYSTEM, RESULT = "Light the hall.", "Lit.", "Be kind.", '{"ok": true}'
CALL = json.dumps({"name": "lamp", "arguments": ARGUMENTS})


def typed(type, key, value):
    return {"type": type, key: value}


SERVICES = {
    "anthropic": {
        "system": [typed("text", "text", SYSTEM) | {"cache_control": {"type": "ephemeral"}}],
        "tools": [LAMP | {"input_schema": SCHEMA}],
        "messages": [
            user(ASK),
            assistant(
                [
                    typed("thinking", "thinking", THOUGHT) | {"signature": "x"},
                    typed("tool_use", "input", ARGUMENTS) | {"id": "1", "name": "lamp"},
                ]
            ),
            user([typed("tool_result", "content", [typed("text", "text", RESULT)]) | {"tool_use_id": "1"}]),
            assistant(DONE),
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}],
        "toolConfig": {"tools": [{"toolSpec": LAMP | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            user([{"text": ASK}]),
            assistant(
                [
                    {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
                    {"toolUse": {"toolUseId": "1", "name": "lamp", "input": ARGUMENTS}},
                ]
            ),
            user([{"toolResult": {"toolUseId": "1", "content": [{"json": {"ok": True}}]}}]),
            assistant([{"text": DONE}]),
        ],
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": [LAMP | {"parameters": SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": ASK}]},
            {
                "role": "model",
                "parts": [{"thought": True, "text": THOUGHT}, {"functionCall": {"name": "lamp", "args": ARGUMENTS}}],
            },
            {"parts": [{"functionResponse": {"name": "lamp", "response": {"ok": True}}}]},
            {"role": "model", "parts": [{"text": DONE}]},
        ],
    },
    "llama-factory": {
        "tools": json.dumps([LAMP | {"parameters": SCHEMA}]),
        "messages": [
            {"role": "system", "content": [typed("text", "value", SYSTEM)], "loss_weight": 0.0},
            user([typed("text", "value", ASK)]),
            assistant([typed("reasoning", "value", THOUGHT), typed("tool_call", "value", CALL)], loss_weight=1.0),
            {"role": "tool", "content": [typed("text", "value", RESULT)]},
            assistant([typed("text", "value", DONE)]),
        ],
    },
    "responses": {
        "tools": [LAMP | {"parameters": SCHEMA}],
        "messages": [
            {"role": "developer", "content": SYSTEM},
            user([typed("input_text", "text", ASK)]),
            typed("reasoning", "summary", [typed("summary_text", "text", THOUGHT)]),
            typed("function_call", "arguments", json.dumps(ARGUMENTS)) | {"name": "lamp", "call_id": "1"},
            typed("function_call_output", "output", RESULT) | {"call_id": "1"},
            assistant([typed("output_text", "text", DONE)]),
        ],
    },
}


@pytest.mark.parametrize("service", SERVICES)
def test_every_service_gives_the_same_conversation(imported, service):
    [row] = imported("a.jsonl", [SERVICES[service]])
    messages = parse_conversation(row["messages"], row["tools"]).messages
    said = [("system", SYSTEM), ("user", ASK), ("assistant", ""), ("tool", RESULT), ("assistant", DONE)]
    assert [(each["role"], each["content"]) for each in messages] == said
    assert messages[2]["reasoning_content"] == THOUGHT
    assert [call["function"] for call in messages[2]["tool_calls"]] == [json.loads(CALL)]
    assert row["tools"] == [{"type": "function", "function": LAMP | {"parameters": SCHEMA}}]


def test_ms_swifts_calls_join_the_turn_before_them(imported):
    calls = [{"role": "tool_call", "content": CALL}] * 2
    [row] = imported("a.jsonl", [{"messages": [user(ASK), assistant("Both."), *calls]}])
    call = {"type": "function", "function": json.loads(CALL)}
    assert row["messages"] == [user(ASK), assistant("Both.", tool_calls=[call, call])]


CHAT = [user("a"), assistant("b")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [CHAT]),
        ("a.json", json.dumps([CHAT], indent=1)),
        ("a.jsonl", [{"text": json.dumps(CHAT)}]),
        ("a.jsonl", [{"prompt": "a", "completion": CHAT[1]}]),
        ("a.jsonl", [{"prompt": CHAT[:1], "completion": "b"}]),
        ("a.jsonl", [{"prompt": CHAT[:1], "completion": CHAT}]),
        ("a.csv", delimited([(repr(CHAT[:1]), json.dumps(CHAT[1:]))], ("prompt", "completion"))),
        ("a.csv", delimited([(repr(CHAT), 1)], ("messages", "score"))),
    ],
    ids=lambda value: "",
)
def test_messages_are_found_wherever_they_are(imported, name, content):
    assert [row["messages"] for row in imported(name, content)] == [CHAT]


def test_messages_are_never_text_unless_asked(run, imported):
    record = {"prompt": "a", "completion": json.dumps(CHAT[1:])}
    assert "--literal" in run("a.jsonl", [record], "--prompt", "prompt", "--target", "{completion}.").refusal()
    assert "--literal" in run("a.jsonl", [record | {"completion": repr(CHAT).replace("}, ", "}\n ")}]).refusal()
    assert imported("a.jsonl", [record], "--literal")[0]["target"] == record["completion"]
    people = '[{"role": "user", "name": "Ann"}]'
    assert imported("a.jsonl", [record | {"completion": people}])[0]["target"] == people


@pytest.mark.parametrize(
    "mark", [{"masked": True}, {"loss": False}, {"loss_weight": 0.0}, {"Train": "false"}, {"step_loss_mask": 0}]
)
def test_a_mark_on_a_message_or_on_all_its_parts_is_followed(imported, mark):
    for marked in (assistant("x") | mark, assistant([typed("text", "text", "x") | mark])):
        [row] = imported("a.jsonl", [{"messages": [user("a"), marked, *CHAT]}])
        assert row["messages"] == [user("a"), assistant("x", weight=0), *CHAT]


def answering(content="b", **keys):
    return {"messages": [user("a"), assistant(content, **keys)]}


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (answering([{"text": "b", "train": False}, {"text": ""}]), "train"),
        (answering([{"text": "b", "keep": False}]), "keep"),
        (answering(loss_scale=0.5), "loss_scale"),
        (answering(mask=True), "mask"),
        (answering(rating=3), "rating"),
        (answering(train_detail=[{"begin_offset": 0, "train": False}]), "train_detail"),
        (answering(meta={"train": False}), "meta"),
        (answering([{"text": "b"}, {"type": "image"}]), "image"),
        ({"messages": [user("a") | {"images": ["a.png"]}, CHAT[1]]}, "images"),
        (answering() | {"videos": ["a.mp4"]}, "videos"),
        (answering() | {"label": 0}, "label"),
        (answering() | {"weight": 0}, "weight"),
        (answering() | {"weight": -1.5}, "weight"),
        (answering() | {"loss_mask": [0, 0]}, "loss_mask"),
        (answering() | {"mask": "Assistant"}, "mask"),
        (answering() | {"only_last": True}, "only_last"),
    ],
)
def test_what_cannot_be_followed_is_refused_until_it_is_ignored(run, imported, record, name):
    assert f"--ignore {name}" in run("a.jsonl", [record]).refusal().replace('"', "")
    assert [row["messages"] for row in imported("a.jsonl", [record], "--ignore", name)] == [CHAT]


def test_bad_answers_can_be_left_out_and_ordinary_columns_change_nothing(imported):
    table = "prompt,completion,label\na,good,True\na,bad,False\n"
    assert [row["target"] for row in imported("a.csv", table, "--skipped", "bad.jsonl")] == ["good"]
    usual = {"score": 0, "source": "x", "images": [], "weight": 1, "mask": "User", "loss": 2.5}
    assert len(imported("a.jsonl", [answering(eot=True) | usual | {"label": n} for n in range(3)])) == 3
    assert len(imported("a.jsonl", [{"text": "a", "label": 0}], "--text", "text")) == 1


def test_an_answer_in_another_column_is_not_lost(run, imported):
    record = {"messages": [*CHAT, user("c")], "response": "d"}
    assert "--prompt messages --target response" in run("a.jsonl", [record]).refusal()
    [row] = imported("a.jsonl", [record], "--prompt", "messages", "--target", "response")
    assert row["messages"] == [user("a"), assistant("b", weight=0), user("c"), assistant("d")]


def calling(arguments, **schema):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    tool = {"name": "f", "parameters": {"properties": {key: {"type": "string"} for key in arguments}} | schema}
    return {"messages": [user("a"), assistant("", tool_calls=[call])], "tools": [{"function": tool}]}


def test_arrows_nulls_are_dropped_and_real_ones_kept(imported):
    records = [calling({"x": "1", "z": None}, required=["z"]), calling({"y": "2"})]
    clean = imported("a.jsonl", records)
    assert clean[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"x": "1", "z": None}
    table = pa.Table.from_pylist(records)
    assert imported("a.jsonl", table.to_pylist()) == imported("a.parquet", parquet(table)) == clean
    assert '"y": null' in json_lines(imported("a.jsonl", table.to_pylist(), "--nulls", "keep"))
    assert '"z": null' in json_lines(imported("a.jsonl", [calling({"z": None})]))


@pytest.mark.skipif("TRUETUNE_TEST_DATA" not in os.environ, reason="needs TRUETUNE_TEST_DATA")
@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("part-flags.jsonl", "--ignore train"),
        ("excel-tab.txt", "--format"),
        ("quotes.tsv", "--no-quoting"),
        ("json-cell.csv", ["Eight."]),
        ("gemini.jsonl", ["Eight."]),
        ("query-history.jsonl", ["Ten."]),
        ("anthropic-tools.jsonl", ["4.1 m."]),
        ("tool-call-role.jsonl", ["4.1 m."]),
        ("value-parts.jsonl", ["Eight.", "4.1 m."]),
        ("pandas-default.json", ["c", "d"]),
    ],
)
def test_the_awkward_files(cli, name, result):
    outcome = cli("data", "import", Path(os.environ["TRUETUNE_TEST_DATA"], "awkward", name), "--output", "out.jsonl")
    if isinstance(result, str):
        assert result in outcome.refusal()
    else:
        assert [row.get("target") or row["messages"][-1]["content"] for row in read()] == result
