"""Every stock chat template that TRL ships, with every kind of conversation that it can itself render."""

import copy
import functools
import importlib.util
import json
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import tiny
from tests.chat_shapes import assistant, row, user
from truetune import ManifestError, tokenise
from truetune.data.rows import parse_row
from truetune.data.tokenize.chat_template import TODAY
from truetune.data.tokenize.loading import _with_defaults, stop_ids

TRL = importlib.util.find_spec("trl")
FILES = sorted((Path(TRL.origin).parent / "chat_templates").glob("*.jinja")) if TRL else []
TEMPLATES = {path.stem: path.read_text() for path in FILES if not path.stem.endswith("_training")}

PARAMETERS = {"type": "object", "properties": {"height": {"type": "string", "description": "How high."}}}
TOOLS = [{"type": "function", "function": {"name": "fly", "description": "Soars.", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "fly", "arguments": {"height": "ARGUMENT"}}}
RESULT = {"role": "tool", "name": "fly", "tool_call_id": CALL["id"], "content": "RESULT1"}
KINDS = {
    "one turn": [user("ASKED1"), assistant("SAID1")],
    "two turns": [
        {"role": "system", "content": "SYSTEM1"},
        user("ASKED1"),
        assistant("SAID1"),
        user("ASKED2"),
        assistant("SAID2"),
    ],
    "a tool call": [user("ASKED1"), assistant("", tool_calls=[CALL]), RESULT, assistant("SAID1")],
    "reasoning": [user("ASKED1"), assistant("SAID1", reasoning_content="THOUGHT1")],
    "reasoning in the text": [user("ASKED1"), assistant("<think>THOUGHT1</think>SAID1")],
    "reasoning twice": [
        each for n in "12" for each in (user(f"ASKED{n}"), assistant(f"SAID{n}", reasoning_content=f"THOUGHT{n}"))
    ],
}
WORDS = re.compile(r"(?:SYSTEM|ASKED|SAID|THOUGHT|RESULT)\d|ARGUMENT")
THINKING_ON = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}
SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</s>|</assistant>")
ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # added, but not special


@pytest.fixture(autouse=True)
def _transformers_clock(monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TODAY))


@functools.cache
def base_tokenizer():
    return tiny.tokenizer()


def tokenizer_of(name, arguments=None):
    """A stand-in for the model's own, with the special tokens that its template names."""
    tokenizer, source = copy.deepcopy(base_tokenizer()), TEMPLATES[name]
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "eos_token": "<|eos|>", "extra_special_tokens": sorted(set(SPECIAL.findall(source)))}
    )
    tokenizer.add_tokens(ORDINARY)
    used = {key: value for key, value in (arguments or {}).items() if re.search(rf"(?<![.\w'\"<]){key}\b", source)}
    tokenizer.chat_template = _with_defaults(source, used)
    return tokenizer


def spellings(messages):
    """The ways in which clients send the same messages."""
    for parts, key, as_text, nothing in [
        (parts, key, as_text, nothing)
        for parts in (False, True)
        for key in ("reasoning_content", "thinking", "reasoning")
        for nothing in ("", None)
        for as_text in (False, True)
    ]:
        spelt = copy.deepcopy(messages)
        for message in spelt:
            message["content"] = (
                [{"type": "text", "text": message["content"]}] if parts else message["content"] or nothing
            )
            if "reasoning_content" in message:
                message[key] = message.pop("reasoning_content")
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield spelt


def words_of(message):
    return WORDS.findall(json.dumps(message))


def served(tokenizer, messages):
    """Returns the tools and each turn's prompt, as transformers renders them; or None if it can't render them all."""
    options, turns = {"tokenize": False}, [n for n, m in enumerate(messages) if m["role"] == "assistant"]
    for tools in (TOOLS, None) if RESULT in messages else (None,):
        for spelt in spellings(messages):
            with suppress(Exception):
                texts = [tokenizer.apply_chat_template(spelt[: n + 1], tools, **options) for n in turns]
                wanted = [word for message in messages for word in words_of(message) if "THOUGHT" not in word]
                has_own = all(
                    word in text for n, text in zip(turns, texts, strict=True) for word in words_of(messages[n])
                )
                is_whole = all(word in texts[-1] for word in wanted + ["Soars."] * bool(tools))
                if has_own and is_whole and not re.search(r"': '(ARGUMENT|SAID1)", texts[-1]):
                    return tools, [
                        tokenizer.apply_chat_template(spelt[:n], tools, add_generation_prompt=True, **options)
                        for n in turns
                    ]
    return None


def turns_of(tokenizer, messages, tools=None):
    """Each supervised stretch, as the tokens before it and its own."""
    examples, _ = tokenise(
        [parse_row(json.dumps(row("a", *messages, tools=tools)).encode(), "train")], tokenizer, 10**5
    )
    for example in examples:
        for is_supervised, run in groupby(range(len(example.tokens)), example.supervised.__getitem__):
            start, *_, last = run = [*run] * 2
            if is_supervised:
                yield example.tokens[:start].tolist(), example.tokens[start : last + 1].tolist()


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_that_a_server_sends_is_followed_by_all_of_the_answer(name):
    usual, thinking, tried = tokenizer_of(name), tokenizer_of(name, THINKING_ON), []
    for kind, messages in KINDS.items():
        tokenizer = thinking if "reasoning" in kind else usual
        if (found := served(tokenizer, messages)) is None:
            continue
        tried.append(kind)
        stops = stop_ids(tokenizer)
        turns = turns_of(tokenizer, messages, found[0])
        answers = [message for message in messages if message["role"] == "assistant"]
        for (prompt, answer), sent, message in zip(turns, found[1], answers, strict=True):
            assert prompt == tokenizer.encode(sent, add_special_tokens=False), kind
            assert sorted(WORDS.findall(tokenizer.decode(answer))) == sorted(words_of(message)), kind
            assert [token in stops for token in answer] == [False] * (len(answer) - 1) + [True], kind
    assert "one turn" in tried
    print("SHOW", name, tried)


DEEPSEEK_END, R1 = "<｜end▁of▁sentence｜>", "THOUGHT1\n</think>\n\nSAID1<｜end▁of▁sentence｜>"  # noqa: RUF001


@pytest.mark.skipif(not TEMPLATES, reason="needs the bench extra")
@pytest.mark.parametrize(
    ("name", "arguments", "kind", "expected"),
    [
        ("deepseek_r1_distill", None, "reasoning in the text", R1),
        ("deepseek_r1_distill", None, "reasoning", R1),
        ("deepseek_r1_distill", None, "one turn", "</think>\n\nSAID1" + DEEPSEEK_END),
        ("deepseek_r1_distill_v2", None, "reasoning in the text", "<think>\n" + R1),
        ("deepseekv3_v5", {"thinking": True}, "reasoning in the text", R1),
        ("qwen3", None, "one turn", "<think>\n\n</think>\n\nSAID1<|im_end|>"),
        ("qwen3", {"enable_thinking": False}, "one turn", "SAID1<|im_end|>"),
        ("qwen3_5_think", None, "one turn", "\n</think>\n\nSAID1<|im_end|>"),
        ("glm4_7", None, "reasoning", "THOUGHT1</think>SAID1<|user|>"),
        ("gptoss", None, "one turn", "<|channel|>final<|message|>SAID1<|return|>"),
        ("inkling", None, "one turn", "<|content_text|>SAID1<|end_message|><|content_model_end_sampling|>"),
    ],
)
def test_what_is_supervised(name, arguments, kind, expected):
    [(_, answer)] = turns_of(tokenizer := tokenizer_of(name, arguments), KINDS[kind])
    assert tokenizer.decode(answer) == expected


@pytest.mark.skipif(not TEMPLATES, reason="needs the bench extra")
@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("inkling", ["<|content_model_end_sampling|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("deepseek_r1_distill", [DEEPSEEK_END]),
        ("phi3", ["<|end|>"]),
    ],
)
def test_the_stop_tokens(name, stops):
    assert (tokenizer := tokenizer_of(name)).convert_ids_to_tokens(stop_ids(tokenizer)) == ["<|eos|>", *stops]


@pytest.mark.skipif(not TEMPLATES, reason="needs the bench extra")
@pytest.mark.parametrize("name", ["deepseekv3_v5", "qwen3_5_nothink"])
def test_reasoning_is_refused_where_the_prompt_turns_it_off(name):
    with pytest.raises(ManifestError, match=r"message 2 has reasoning.*model\.chat_template_kwargs"):
        list(turns_of(tokenizer_of(name), KINDS["reasoning in the text"]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_awkward_conversation_loses_nothing_or_is_refused(name):
    tokenizer = tokenizer_of(name, THINKING_ON)
    for text in ("SAID1 <think>SAID2</think> SAID3", "<think>THOUGHT1</think>SAID1 </think> SAID2"):
        with suppress(ManifestError):
            [(_, answer)] = turns_of(tokenizer, [user("a"), assistant(text)])
            assert WORDS.findall(tokenizer.decode(answer)) == WORDS.findall(text)


@pytest.mark.skipif(not TEMPLATES, reason="needs the bench extra")
@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen2", "deepseekv3_v2"])
def test_a_greeting_that_no_server_could_prompt_for_is_context(name):
    [(prompt, answer)] = turns_of(tokenizer := tokenizer_of(name), [assistant("Hello."), *KINDS["one turn"]])
    assert "Hello." in tokenizer.decode(prompt) and "SAID1" in tokenizer.decode(answer)


@pytest.mark.skipif(not TEMPLATES, reason="needs the bench extra")
def test_a_closing_tag_alone_is_text_unless_the_prompt_opens_it():
    for name, expected in {
        "gptoss": "<|channel|>final<|message|>a</think>b<|return|>",
        "glm4_7": "a</think>b<|user|>",
    }.items():
        [(_, answer)] = turns_of(tokenizer := tokenizer_of(name), [user("a"), assistant("a</think>b")])
        assert tokenizer.decode(answer) == expected


@pytest.mark.skipif(not TEMPLATES, reason="needs the bench extra")
def test_two_answers_in_a_row():
    turns = turns_of(tokenizer := tokenizer_of("qwen3"), [*KINDS["one turn"], assistant("SAID2")])
    assert [WORDS.findall(tokenizer.decode(answer)) for _, answer in turns] == [["SAID1"], ["SAID2"]]
