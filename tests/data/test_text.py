"""Rows of plain text, and the windows that they are cut into."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from tests import plain, sessions, tiny
from truetune import tokenise
from truetune.data import manifest
from truetune.data.rows import Row

TOKENIZER, WITH_BOS = tiny.tokenizer(), tiny.tokenizer()
WITH_BOS.add_special_tokens({"bos_token": "<s>"})
WITH_BOS.backend_tokenizer.post_processor = processors.TemplateProcessing(
    single="<s> $A", special_tokens=[("<s>", WITH_BOS.bos_token_id)]
)
LONG = "the cat sees a dog, and then sleeps.\n" * 9


@given(st.text(min_size=1), st.integers(3, 30), st.sampled_from([TOKENIZER, WITH_BOS]))
def test_every_token_and_one_eos_is_a_target_once_after_the_token_before_it(text, limit, tokenizer):
    windows, rejected = tokenise([Row("a", None, text)], tokenizer, limit)
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    opening = tokenizer.bos_token_id or tokenizer.eos_token_id
    pairs = [(w.tokens[at - 1], w.tokens[at]) for w in windows for at in range(len(w.tokens)) if w.supervised[at]]
    assert pairs == list(zip([opening, *tokens], tokens, strict=False))
    assert not rejected
    assert all(len(window.tokens) == limit for window in windows[:-1])
    assert len(windows[-1].tokens) <= limit
    assert tokenizer is TOKENIZER or {window.tokens[0] for window in windows} == {opening}


def test_texts_and_pairs_train_as_the_plain_loop_does(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 300)
    rows = [tiny.text_row("long", LONG), tiny.row("pair"), tiny.text_row("short", "a")]
    train = {"batch_size": 3, "learning_rate": 0.003}
    job = tiny.write_job(tmp_path, llama, rows, data={"max_seq_len": 17}, train=train | {"shuffle": False})
    long, short = ([0, *TOKENIZER.encode(text), 0] for text in (LONG, "a"))
    examples = [(long[start : start + 17], 1) for start in range(0, len(long) - 1, 16)]
    expected = plain.train(plain.load(llama), [*examples, *plain.encode(llama, rows[1:2]), (short, 1)], **train)
    losses = [step["loss"] for step in sessions.train(sessions.fresh(job))]
    assert losses == pytest.approx([step["loss"] for step in expected], rel=1e-5)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (tiny.text_row("x", ""), "text is empty"),
        (tiny.text_row("x", ["a"]), "text is an array"),
        (tiny.text_row("x", f"a{tiny.EOS}b"), "Give each document its own row"),
        (tiny.text_row("x", "a") | {"prompt": "b"}, 'It belongs to the schema_version "barun-sft-example-v1"'),
        ({"id": "x", "text": "a"}, 'A row needs "schema_version": "truetune-text-v1", "id" and "text"'),
        (tiny.text_row("long", "a"), 'id "long" is already on line 1'),
        (tiny.row("x", "y" * 40), "1 of 2 rows are overlength"),
        (tiny.text_row("x", "a") | {"metadata": {"source_split": "test"}}, "held-out"),
    ],
)
def test_a_bad_row_after_a_long_text_is_refused_with_its_own_line(cli, tmp_path, llama, row, cause):
    job = tiny.write_job(tmp_path, llama, [tiny.text_row("long", LONG), row], data={"max_seq_len": 20})
    message = cli("check", job).refusal()
    assert "train.jsonl line 2: " in message
    assert cause in message


def test_a_text_in_both_manifests_is_refused(cli, tmp_path, llama):
    train, val = ([tiny.text_row(f"{name}1", LONG + name), tiny.text_row(f"{name}2", LONG)] for name in "tv")
    message = cli("check", tiny.write_job(tmp_path, llama, train, val, data={"max_seq_len": 20})).refusal()
    assert "val.jsonl line 2: the text is also in" in message
    assert "train.jsonl line 2" in message


@pytest.mark.slow
def test_a_text_of_megabytes_is_counted_whole(cli, tmp_path, llama):
    text = " cat" * 500_000
    report = cli("check", tiny.write_job(tmp_path, llama, (json.dumps(tiny.text_row("a", text)) + "\r\n").encode()))
    assert "supervised tokens 500001 " in " ".join(report.stdout.split())
