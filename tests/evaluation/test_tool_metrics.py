"""The metrics of tool calls, under our chat templates and every stock one that writes calls."""

import functools
import json
import os
import random
import socket
import time
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import truetune
from tests import sessions, tiny
from tests.chat_shapes import assistant, row, user
from tests.data.test_stock_templates import SPECIAL, TEMPLATES, tokenizer_of
from truetune.data.examples import Example
from truetune.data.rows import parse_row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.question import Question
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import InputError
from truetune.evaluation.scoring.metrics import first_fault, score_with
from truetune.evaluation.scoring.scorers import Scorers
from truetune.evaluation.task import Task
from truetune.model.sampling.contract import Answer

NAMES = ["tool_name", "tool_call", "invented_tools", "invalid_arguments"]
OURS = {path.stem: path.read_text() for path in Path(truetune.__file__).parent.glob("job/templates/*.jinja")}
TYPES = {"note": "string", "code": "string", "height": "integer", "fast": "boolean", "via": "array", "at": "object"}
FLIGHT = {"note": 'a "b", c\né \\n', "code": "007", "height": 30, "fast": True, "via": [1.5, "x"], "at": {"k": "v"}}
FLY, LAND = ("fly", FLIGHT), ("land", {})


def tool(name, **parameters):
    schema = {"type": "object", "properties": {}} | parameters
    return {"type": "function", "function": {"name": name, "description": "Moves.", "parameters": schema}}


PROPERTIES = {name: {"type": kind, "description": "A part."} for name, kind in TYPES.items()}
TOOLS = [tool("fly", properties=PROPERTIES, required=["height"]), tool("land")]


@functools.lru_cache(maxsize=4)
def task_of(name):
    if name in OURS:
        tokenizer = tiny.tokenizer()
        tokenizer.add_special_tokens({"extra_special_tokens": SPECIAL.findall(OURS[name])})
        tokenizer.chat_template = OURS[name]
    elif name in TEMPLATES:
        tokenizer = tokenizer_of(name)
    else:
        pytest.skip("needs the bench extra")
    scorers = Scorers.of(NAMES, None, ("--metric", "--answer"))
    return Task(RowTokenizer.of(tokenizer, 10**6, 10**6), tuple(range(10**4)), None, 8, scorers)


def calling(*calls, text="", **more):
    made = [{"id": f"abcdefgh{n}", "function": {"name": x, "arguments": y}} for n, (x, y) in enumerate(calls)]
    return assistant(text, tool_calls=made, **more)


def question_of(task, message, tools=TOOLS):
    parsed = parse_row(json.dumps(row("r1", user("Go."), message, tools=tools)).encode(), "train")
    [example] = task.tokenizer.encode_conversation(parsed.conversation)
    return Question.of(parsed, Example("", np.array(example.tokens), np.array(example.mask, bool)), task.tokenizer)


def attempt_of(task, answer, reference, tools=TOOLS):
    """The answer is a text, or a message, which is then written as the template writes it."""
    question = question_of(task, reference, tools)
    if isinstance(answer, str):
        return replace(task._attempt(question, Answer(question.target)), written=answer)
    return task._attempt(question, Answer(question_of(task, answer, tools).target))


def scores(*arguments):
    attempt = attempt_of(*arguments)
    return [score_with(name, attempt) for name in NAMES]


def can_write(task, message, tools):
    try:
        return bool(question_of(task, message, tools))
    except RowError:
        return False


@pytest.mark.parametrize("name", [*OURS, *TEMPLATES])
def test_calls_are_read_as_each_template_writes_them(name):
    task, right, talk = task_of(name), calling(FLY), assistant("I can't fly [there] (to={x}).")
    tools = TOOLS if can_write(task, right, TOOLS) else None
    if not can_write(task, right, tools):
        assert "writes none that can be read" in first_fault("tool_call", [attempt_of(task, talk, talk, None)])
        return

    def expect(answer, reference, expected):
        assert scores(task, answer, reference, tools) == (expected if tools else [*expected[:2], None, None]), answer

    expect(right, right, [1, 1, 0, 0])
    expect(calling(("fly", FLIGHT | {"height": 31})), right, [1, 0, 0, 0])
    expect(calling(("fly", FLIGHT | {"height": "high"})), right, [1, 0, 0, 1])
    expect(calling(("swim", {})), right, [0, 0, 1, 0])
    expect(talk, right, [0, 0, 0, 0])
    expect(talk, talk, [1, 1, 0, 0])
    expect(calling(LAND), talk, [0, 0, 0, 0])
    expect(attempt_of(task, right, right, tools).written.partition("007")[0], talk, [0, 0, 0, 1])
    if can_write(task, both := calling(FLY, LAND), tools):
        expect(calling(LAND, FLY), both, [1, 1, 0, 0])
        expect(calling(FLY, FLY), both, [0, 0, 0, 0])
        expect(both, right, [0, 0, 0, 0])
    for more in ({"text": "On my way."}, {"reasoning_content": "Up it goes."}):
        if can_write(task, message := calling(FLY, **more), tools):
            expect(message, message, [1, 1, 0, 0])


LANDS = '<tool_call>{"name": "land", "arguments": {}}</tool_call>'
HARMONY = "<|channel|>analysis<|message|>Down.<|end|><|start|>assistant<|channel|>commentary to=functions.land "


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("chatml", 'Yes. <tool_call>\n{ "arguments":{},"name":"land" }\n</tool_call> Done.', [1, 1, 0, 0]),
        ("chatml", '<tool_call>{"name": "land"}</tool_call>', [1, 1, 0, 0]),
        ("chatml", '<tool_call>{"name": "land", "args": {"a": 1}}</tool_call>', [0, 0, 0, 1]),
        ("chatml", '<tool_call>{"name": "land", "arguments": []}</tool_call>', [0, 0, 0, 1]),
        ("chatml", '<tool_call>{"name": "land", "arguments": {"a": NaN}}</tool_call>', [0, 0, 0, 1]),
        ("chatml", '<tool_call>{"name": "dive", "arguments": {', [0, 0, 1, 1]),
        ("chatml", LANDS.removesuffix("</tool_call>"), [0, 0, 0, 1]),
        ("chatml", LANDS + "<tool_call>oops", [0, 0, 0, 1]),
        ("chatml", f"<think>{LANDS}</think>No.", [0, 0, 0, 0]),
        ("chatml", f"<think>{LANDS}", [0, 0, 0, 0]),
        ("chatml", f"<think>{LANDS}</think>{LANDS}", [1, 1, 0, 0]),
        ("gptoss", HARMONY + "<|constrain|>json<|message|>{}", [1, 1, 0, 0]),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "land", "parameters": {}}', [1, 1, 0, 0]),
        ("llama3_1", '{"name": "land", "area": 3}', [0, 0, 0, 0]),
        ("qwen3_coder", "<tool_call><function=land></function></tool_call>", [1, 1, 0, 0]),
        ("qwen3_coder", LANDS, [0, 0, 0, 1]),
    ],
)
def test_answers_that_no_template_wrote(name, answer, expected):
    assert scores(task_of(name), answer, calling(LAND)) == expected


def test_saying_nothing_is_not_the_right_way_to_call_nothing():
    attempt = attempt_of(task_of("qwen3_thinking_2507"), "Let me see", assistant("No."))
    changes = [{}, {"has_stopped": False}, {"written": "Hm.</think> "}]
    assert [score_with("tool_call", replace(attempt, **each)) for each in changes] == [1, 0, 0]


def test_a_reference_may_have_its_call_in_its_text():
    assert [scores(task_of("chatml"), answer, assistant(LANDS))[1] for answer in (calling(LAND), "No.")] == [1, 0]


@pytest.mark.parametrize("name", ["plain", "qwen3_coder", "gemma4", "lfm2_2_5", "olmo3_instruct", "glm4moe"])
def test_changing_any_argument_changes_the_score(name):
    rng, task = random.Random(0), task_of(name)

    def value(depth=0):
        scalars = [rng.randint(-9, 999), rng.random(), rng.random() < 0.5, "".join(rng.choices("ab '\",)é\n", k=5))]
        return rng.choice(scalars if depth else [*scalars, str(rng.randint(2, 9)), [value(1)], {"k": rng.random()}])

    for _ in range(20):
        right = {key: value() for key in "xyz"}
        wrong = right | {rng.choice("xyzw"): [value(1), 0]}
        answers = [calling(("land", each)) for each in (dict(reversed(right.items())), wrong)]
        assert [scores(task, answer, calling(("land", right)))[:2] for answer in answers] == [[1, 1], [1, 0]], right


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"minimum": 2}}}, {"a": 2}, {"a": 1}),
        ({"type": "dict", "properties": {"type": {"type": "float"}}}, {"type": 1.5}, {"type": "x"}),
        ({"properties": {"a": {"items": [{"type": "integer"}]}}}, {"a": [1]}, {"a": [True]}),
        ({"additionalProperties": False}, {}, {"a": 1}),
    ],
)
def test_schemas(schema, good, bad):
    tools = [tool("land", **schema)]
    attempts = [attempt_of(task_of("plain"), calling(("land", each)), calling(LAND), tools) for each in (good, bad)]
    assert first_fault("invalid_arguments", attempts) is None
    assert [score_with("invalid_arguments", attempt) for attempt in attempts] == [0, 1]


def test_a_schema_elsewhere_is_refused_and_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        tools = [tool("land", properties={"a": {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}})]
        attempt = attempt_of(task_of("plain"), calling(("land", {"a": 1})), calling(LAND), tools)
        assert 'the schema of "land" has a $ref to "http' in first_fault("invalid_arguments", [attempt])
        with pytest.raises(Exception, match="Unresolvable"):
            score_with("invalid_arguments", attempt)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_check_refuses_a_call_that_cannot_be_read_back():
    task = task_of("qwen3_coder")
    unreadable = calling(("fly", {"note": "a</parameter><parameter=code>b"}))
    with pytest.raises(InputError, match='--metric: tool_name can\'t read back the call of the row "r1"'):
        task.check([question_of(task, calling(FLY)), question_of(task, unreadable)])


def test_other_faults():
    attempt = attempt_of(task_of("plain"), "No.", calling(LAND), [tool("land", required=3)])
    assert "isn't a JSON Schema" in first_fault("invalid_arguments", [attempt])
    assert "scores conversations" in first_fault("tool_name", [replace(attempt, context=None)])


@pytest.mark.parametrize("name", ["plain", "qwen3_coder", "gemma4", "lfm2_2_5", "llama3_1", "gptoss"])
def test_an_answer_that_repeats_itself_is_read_quickly(name):
    task, started = task_of(name), time.process_time()
    attempt = attempt_of(task, calling(FLY), calling(FLY))
    for end in range(1, len(attempt.written), 17):
        head = attempt.written[:end]
        for written in (head * 500, head + " " * 20_000, head + "[" * 20_000):
            assert score_with("tool_call", replace(attempt, written=written)) == 0
    assert time.process_time() - started < 3


def test_in_a_runs_evaluation_and_as_a_reward(tmp_path, llama):
    """A model with random weights calls nothing, which is right for half of the rows."""
    answers = [calling(LAND), assistant("No.")] * 2
    rows = [row(f"t{n}", user(f"the cat {n}"), each, tools=TOOLS[1:]) for n, each in enumerate(answers)]
    val = [row(f"v{n}", user(f"a dog {n}"), each, tools=TOOLS[1:]) for n, each in enumerate(answers)]
    grpo = {"rewards": ["tool_call"], "group_size": 2, "max_new_tokens": 6}
    sections = {"grpo": grpo, "eval": {"metrics": ["tool_name"]}, "train": {"batch_size": 4, "epochs": 1}}
    job = tiny.write_job(tmp_path, llama, rows, val, **sections)
    session = sessions.fresh(job, "model.chat_template=plain", "data.max_seq_len=256")
    found = sessions.train(session)[-1] | session.validations[-1]
    expected = {"rewards/tool_call": 0.5, "val_tool_name": 0.5, "val_invented_tools": 0, "val_invalid_arguments": 0}
    assert {name: found[name] for name in expected} == expected


def test_in_the_eval_command(cli, llama):
    answers = [calling(LAND), assistant("No."), assistant("Never."), assistant("Not now.")]
    rows = [row(f"e{n}", user(f"the cat {n}"), each, tools=TOOLS[1:]) for n, each in enumerate(answers)]
    tiny.write_manifest(Path("test.jsonl"), rows)
    flags = ["--metric", "tool_call", "--chat-template", "plain", "--max-new-tokens", 6, "--json"]
    [found] = json.loads(cli("eval", llama, "--data", "test.jsonl", *flags).stdout)["models"]
    assert [found[name] for name in NAMES[1:]] == [0.75, 0, 0]


@pytest.mark.skipif("TRUETUNE_TEST_DATA" not in os.environ, reason="needs TRUETUNE_TEST_DATA")
@pytest.mark.parametrize("name", ["chatml", "qwen3_coder"])
def test_drone_calls_agree_with_a_comparison_of_the_rows_themselves(name):
    lines = Path(os.environ["TRUETUNE_TEST_DATA"], "openai-chat", "drone_training.jsonl").read_text().splitlines()
    rows, task = list(map(json.loads, lines)), task_of(name)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in rows[0]["tools"]}
    functions = [each["messages"][-1]["tool_calls"][0]["function"] for each in rows]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    questions = [question_of(task, calling(call), rows[0]["tools"]) for call in calls]
    for index, (right, question) in enumerate(zip(calls, questions, strict=True)):
        for other in (index, index - 1, index - 7):
            given, attempt = calls[other], task._attempt(question, Answer(questions[other].target))
            is_valid = jsonschema.Draft202012Validator(schemas.get(given[0], {})).is_valid(given[1])
            expected = [given[0] == right[0], given == right, given[0] not in schemas, not is_valid]
            assert [score_with(metric, attempt) for metric in NAMES] == expected
