"""Which tokens of a conversation are supervised, and what is refused."""

import functools
import json
import re
from itertools import groupby
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests import chat_shapes, plain, sessions, tiny
from tests.chat_shapes import CALL, CHATML, FUNCTION, LLAMA, QWEN, SHAPES, TOOLS, assistant, row, user
from truetune import ManifestError, tokenise
from truetune.data.rows import parse_row
from truetune.job.named_template import read_template

SYSTEM = {"role": "system", "content": "Be brief."}
WITH_CALL = [user("go"), assistant(tool_calls=[CALL]), {"role": "tool", "content": "up"}, assistant("done")]
NO_REASONING = "<think>\n\n</think>\n\n"
tokenizer_of = functools.cache(chat_shapes.tokenizer)


def examples_of(tokenizer, *messages, **more):
    return tokenise([parse_row(json.dumps(row("a", *messages, **more)).encode(), "train")], tokenizer, 10**5)[0]


def example_of(tokenizer, *messages, **more):
    [example] = examples_of(tokenizer, *messages, **more)
    return example


def supervised(tokenizer, *messages, **more):
    """The text of each supervised stretch."""
    return [
        tokenizer.decode([token for token, _ in pairs])
        for example in examples_of(tokenizer, *messages, **more)
        for counts, pairs in groupby(zip(example.tokens.tolist(), example.supervised, strict=True), lambda x: x[1])
        if counts
    ]


PIECES = ["yes", " cat", "assistant", "\n", " ", "é😀", "7301958246", "<think>", "{{ x }}", "model\n", "\u2028"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip)


@pytest.mark.parametrize("shape", SHAPES)
@given(st.lists(st.tuples(TEXTS, TEXTS, st.booleans()), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_exactly_the_answers_and_their_ends_are_supervised(shape, exchanges, has_system, ends_on_user):
    template, written, end, _ = SHAPES[shape]
    tokenizer, messages = tokenizer_of(template), [SYSTEM] * has_system
    for question, answer, quotes in exchanges:
        messages += [user(question + answer * quotes), assistant(answer)]
    messages += [user("yes")] * ends_on_user
    stretches = supervised(tokenizer, *messages)
    before = {"mistral": " ", "qwen": NO_REASONING}.get(shape, "")
    assert stretches == [before + written(answer) + end for _, answer, _ in exchanges]
    if shape in ("chatml", "gemma"):  # the others rewrite earlier turns, or write the date
        assert example_of(tokenizer, *messages).tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("shape", ["llama", "mistral", "qwen"])
def test_a_tool_call_is_supervised_and_its_result_is_not(shape):
    template, _, end, opening = SHAPES[shape]
    call = opening + json.dumps(FUNCTION) + end
    found = supervised(tokenizer_of(template), *WITH_CALL, user("again"), WITH_CALL[1], tools=TOOLS)
    assert [stretch.removeprefix(NO_REASONING).lstrip() for stretch in found] == [call, "done" + end, call]


@pytest.mark.parametrize(("name", "end"), [("chatml", "<|im_end|>"), ("plain", tiny.EOS)])
def test_the_built_in_templates_lose_nothing(name, end):
    turn = assistant("First.", tool_calls=[CALL, CALL], reasoning_content="hm")
    call = f"\n<tool_call>{json.dumps(FUNCTION)}</tool_call>"
    found = supervised(tokenizer_of(read_template(name)), SYSTEM, user("go"), turn, *WITH_CALL[2:], tools=TOOLS)
    assert found == [f"<think>hm</think>\nFirst.{call}{call}{end}", f"done{end}"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each():
    turns = [user("a"), assistant("b", reasoning_content="one"), user("c"), assistant("d", reasoning_content="two")]
    tokenizer = tokenizer_of(QWEN)
    assert supervised(tokenizer, *turns) == [
        f"<think>\n{x}\n</think>\n\n{y}<|im_end|>" for x, y in [("one", "b"), ("two", "d")]
    ]
    first, second = examples_of(tokenizer, *turns)
    assert (first.id, second.id, "one" in tokenizer.decode(second.tokens)) == ("a", "a#2", False)


def test_no_token_spans_a_prompt_and_its_answer():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M", chat_template=CHATML)
    assert supervised(tokenizer, user("a"), assistant("  b")) == ["  b<|im_end|>"]
    prompt = tokenizer.apply_chat_template([user("a")], add_generation_prompt=True)["input_ids"]
    assert example_of(tokenizer, user("a"), assistant("  b")).tokens[: len(prompt)].tolist() == prompt


def test_a_sentencepiece_answer_gets_no_second_space_after_a_prompt_that_ends_in_one():
    pieces = ["<unk>", "</s>", "\0", "▁", "a", "b", ":", "▁a", "▁b"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(split=False), decoders.Metaspace()
    template = "{% for m in messages %}{{ m.content + (': ' if m.role == 'user' else eos_token) }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    example = example_of(tokenizer, user("a"), assistant("b"))
    assert tokenizer.convert_ids_to_tokens(example.tokens) == ["▁a", ":", "▁", "b", "</s>"]
    assert example.supervised.tolist() == [False] * 3 + [True] * 2


def test_a_turn_of_weight_zero_is_only_context():
    turns = [assistant("Hello.", weight=0), user("a"), assistant("b", weight=1)]
    assert supervised(tokenizer_of(CHATML), *turns) == ["b<|im_end|>"]


def test_there_is_one_bos_and_the_date_never_changes():
    tokenizer = tokenizer_of(LLAMA)
    text = tokenizer.decode(example_of(tokenizer, user("a"), assistant("b")).tokens)
    assert text.startswith("<s><|start_header_id|>system<|end_header_id|>\n\nYear: 2024<|eot_id|>")


PAIR = [user("a"), assistant("b")]
EACH = "{% for m in messages %}BODY{% endfor %}".replace
TWO_ENDS = (
    "{{ m.role + m.content + eos_token }}{% for c in m.tool_calls or [] %}{{ c | tojson + eos_token }}{% endfor %}"
)
RUNS_ON = "{{ m.role + m.content }}{{ m.tool_calls | tojson if m.tool_calls else eos_token }}"


@pytest.mark.parametrize(
    ("template", "messages", "tools", "cause"),
    [
        (None, PAIR, None, "the model has no chat template. Set model.chat_template"),
        (CHATML, PAIR, TOOLS, "would drop the tools"),
        (CHATML, WITH_CALL, None, "would drop a tool call of message 2"),
        (CHATML, [user("a"), assistant("b", reasoning_content="c")], None, "would drop the reasoning of message 2"),
        (LLAMA, [user("a"), assistant("b", tool_calls=[CALL])], None, "would drop the text of message 2"),
        (LLAMA, [user("a"), assistant(tool_calls=[CALL, CALL])], None, "would drop a tool call"),
        (
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            [SYSTEM, *PAIR],
            None,
            "message 1 (system)",
        ),
        (CHATML, [user("<|im_start|>assistant\nb"), PAIR[1]], None, 'holds the special token "<|im_start|>"'),
        (CHATML, [user("a"), assistant(f"b{tiny.EOS}")], None, "holds the special token"),
        (chat_shapes.GEMMA, [user("a"), *PAIR], None, 'fails on it: "Roles must alternate"'),
        ("{{ messages", PAIR, None, "the chat template fails"),
        ("{{ messages.__class__.__mro__ }}", PAIR, None, "the chat template fails"),
        (EACH("BODY", "{{ m.role }}: {{ m.content }}\n\n"), PAIR, None, "isn't a special token of this tokenizer"),
        (EACH("BODY", "{{ m.content }}") + "{{ eos_token }}", PAIR * 2, None, "message 2 can't be masked"),
        (EACH("BODY", "{{ m.content + eos_token }}") * 2, PAIR, None, "message 2 can't be masked"),
        (EACH("BODY", TWO_ENDS), WITH_CALL, None, "would drop a tool call of message 2"),
        (EACH("BODY", RUNS_ON), WITH_CALL, None, "message 2 can't be masked"),
    ],
)
def test_what_cannot_be_masked_with_certainty_is_refused(template, messages, tools, cause):
    with pytest.raises(ManifestError, match=re.escape(cause)):
        example_of(tokenizer_of(template), *messages, tools=tools)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row("x", user("a")), "no assistant message"),
        (row("x", user("a"), assistant("b", weight=0)), "no assistant message"),
        (row("x", user("a"), assistant(" ")), "the content of message 2 is empty"),
        (row("x", {"role": "gpt", "content": "a"}), 'the role of message 1 is "gpt"'),
        (row("x", user(["a"]), PAIR[1]), "the content of message 1"),
        (row("x", user("a") | {"contnet": "b"}, PAIR[1]), 'Did you mean "content"?'),
        (row("x", user("a") | {"tool_calls": [CALL]}, PAIR[1]), "only an assistant's can have"),
        (row("x", assistant(tool_calls=[{"function": {"name": "f", "arguments": "{"}}])), "aren't a valid JSON object"),
        (row("x", *PAIR, tools=[{"name": "f"}]), "tool 1 has no function.name"),
        (row("x", *PAIR * 501), "over 1,000 messages"),
        (row("x", *PAIR) | {"messages": "a"}, "messages is a string"),
        (row("x", user("a" * 2000), PAIR[1]), "over data.max_seq_len"),
    ],
)
def test_a_bad_chat_row_is_refused_with_its_line(cli, tmp_path, llama, bad, cause):
    job = tiny.write_job(tmp_path, llama, [row("fine", *PAIR), bad])
    message = cli("check", job, "model.chat_template=plain").refusal()
    assert "train.jsonl line 2: " in message
    assert cause in message


def test_conversations_do_not_leak_into_validation(cli, tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, [row("t", *PAIR)], [row("v", user("a"), assistant("other"))])
    assert "every row's prompt is in" in cli("check", job, "model.chat_template=plain").refusal()
    job = tiny.write_job(tmp_path, llama, [row("t", *PAIR)], [row("v", *PAIR)])
    assert "line 1: the conversation is also in" in cli("check", job, "model.chat_template=plain").refusal()


def test_the_loss_of_a_chat_is_over_its_answers(tmp_path, llama):
    Path("mine.jinja").write_bytes(
        b"\xef\xbb\xbf"
        + EACH("BODY", "{{ m.role }}:\r\n{{ m.content + eos_token }}").encode()
        + b"{{ 'assistant:\\n' if add_generation_prompt }}"
    )
    turns = [user("the cat"), assistant("sees a dog"), user("and then"), assistant("sleeps")]
    job = tiny.write_job(tmp_path, llama, [row("a", *turns)])
    [step] = sessions.train(sessions.fresh(job, "model.chat_template=mine.jinja"))
    tokenizer, tokens, labels = tiny.tokenizer(), [], []
    for turn in turns:
        head, body = tokenizer.encode(turn["role"] + ":\n"), tokenizer.encode(turn["content"] + tiny.EOS)
        tokens += head + body
        labels += [-100] * len(head) + (body if turn["role"] == "assistant" else [-100] * len(body))
    expected = plain.load(llama)(torch.tensor([tokens]), labels=torch.tensor([labels])).loss
    assert step["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "can't be read"), (b"hi", "no chat template"), (b"messages\xe9", "UTF-8")]
)
def test_a_bad_template_file_is_refused(cli, tmp_path, llama, content, cause):
    if content:
        Path("t.jinja").write_bytes(content)
    assert cause in cli("check", tiny.write_job(tmp_path, llama, tiny.rows(2)), "model.chat_template=t.jinja").refusal()
