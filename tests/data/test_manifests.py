"""Every rule for a manifest, through `truetune check`."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests import gsm8k, plain, sessions, tiny
from truetune.data import manifest
from truetune.data.rows import parse_row
from truetune.errors import ManifestError
from truetune.job.schema import ManifestPin


def line(**fields):
    return json.dumps({k: v for k, v in (tiny.row("x") | fields).items() if v is not ...}).encode()


def with_raw_metadata(raw):
    return line()[:-1] + b', "metadata": {"n": ' + raw + b"}}"


def lines(rows):
    return b"".join(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)


BAD_ROWS = {
    "the row is blank": b" ",
    "invalid JSON at character 8": b'{"id": }',
    "Extra data": line() + b"\r" + line(),
    "NaN isn't": with_raw_metadata(b"NaN"),
    "-Infinity isn't": with_raw_metadata(b"-Infinity"),
    "1e999 overflows": with_raw_metadata(b"1e999"),
    "9 overflows": with_raw_metadata(b"9" * 5000),
    'key "a" is repeated': with_raw_metadata(b'{"a": 1, "a": 2}'),
    "nested over 64 deep": with_raw_metadata(b"[" * 63 + b"]" * 63),
    "nested over 64 deep, the limit": with_raw_metadata(b"[" * 100_000),
    "an array, not an object": b"[1]",
    'unknown field "taget". Did you mean "target"?': line(taget="a"),
    '"target" is missing': line(target=...),
    '"schema_version" is missing': line(schema_version=...),
    'schema_version is "v2"': line(schema_version="v2"),
    "id is a number": line(id=7),
    "id is blank": line(id=" \t"),
    "prompt is null": line(prompt=None),
    "target is empty": line(target=""),
    "metadata is null": line(metadata=None),
    'id "t1" is already on line 2': line(id="t1"),
    "\\ud83d is a lone surrogate": line(prompt="\ud83d"),
    "\\udc00 is a lone surrogate": line(metadata={"\udc00": 1}),
    "(0xe9) isn't UTF-8": line().replace(b"cat", b"caf\xe9"),
    "the prompt holds the EOS token": line(prompt=f"a{tiny.EOS}b"),
    "the target holds the EOS token": line(target=f"a{tiny.EOS}"),
    '"TeSt", which is held-out': line(metadata={"source_split": "TeSt"}),
    '"final_eval", which is held-out': line(metadata={"derived_split": "final_eval"}),
    "source_split is a number": line(metadata={"source_split": 1}),
    "the train manifest takes only train": line(metadata={"derived_split": "dev"}),
    "over data.max_seq_len (1024)": line(prompt="x" * 2000),
    "over 16 MiB": line(prompt="x" * 2**24),
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_is_refused_with_its_file_line_and_cause(cli, tmp_path, llama, monkeypatch, cause):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 300)
    job = tiny.write_job(tmp_path, llama, lines(tiny.rows(7)) + BAD_ROWS[cause] + b"\n" + line(id="last"))
    message = cli("check", job).refusal()
    assert "train.jsonl line 8: " in message
    assert cause in message
    assert len(message) < 500


@pytest.mark.parametrize(
    ("val", "parts"),
    [
        ([], ["val.jsonl: the file is empty"]),
        ([tiny.row("v"), tiny.row("t2", "new")], ['val.jsonl line 2: id "t2" is also in', "train.jsonl line 3"]),
        ([tiny.rows(2)[1] | {"id": "v"}], ["val.jsonl line 1: the prompt and target are", "train.jsonl line 2"]),
        ([tiny.row("v", metadata={"source_split": "Eval"})], ["val.jsonl line 1", "held-out"]),
        ([tiny.row("v", metadata={"derived_split": "train"})], ["val.jsonl line 1", "dev or val or validation"]),
    ],
)
def test_a_bad_val_manifest_is_refused(cli, tmp_path, llama, val, parts):
    message = cli("check", tiny.write_job(tmp_path, llama, tiny.rows(4), val)).refusal()
    assert all(part in message for part in parts), message


def test_rows_with_a_prompt_of_the_training_data_are_left_out_and_counted(cli, tmp_path, llama):
    train = [*tiny.rows(4), tiny.row("split", "ab", "c")]
    val = [row | {"id": f"v{n}", "target": "other"} for n, row in enumerate(train[:2])] + [tiny.row("v", "a", "bc")]
    outcome = cli("check", tiny.write_job(tmp_path, llama, train, val))
    assert outcome.returncode == 0
    assert "leaves out 2 rows" in outcome.stderr


def test_text_that_encodes_to_no_token_is_refused(cli, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    spec = json.loads((model / "tokenizer.json").read_text())
    spec["normalizer"] = {"type": "Strip", "strip_left": True, "strip_right": True}
    (model / "tokenizer.json").write_text(json.dumps(spec))
    job = tiny.write_job(tmp_path, model, [tiny.row("a"), tiny.row("b", target="  ")])
    assert "line 2: the target encodes to no token" in cli("check", job).refusal()


def delivered(job, *overrides):
    steps = sessions.fresh(job, "train.shuffle=false", "train.packs_per_step=1", *overrides).planned_steps("train")
    examples = [example for step in steps for pack in step.packs for example in pack.examples]
    return [(example.tokens.tolist(), example.supervised.tolist().index(True)) for example in examples]


ODD_ROWS = [*tiny.rows(9), tiny.row("odd", "a\u2028b\u0085c\r\n e\u0301 ", " \ufeff😀 ", metadata={"n": [1.5, None]})]


@pytest.mark.parametrize(
    "saved",
    [lines(ODD_ROWS), lines(ODD_ROWS)[:-1], b"\xef\xbb\xbf" + lines(ODD_ROWS).replace(b"\n", b"\r\n")],
    ids=["clean", "no last newline", "BOM and CRLF"],
)
def test_text_reaches_the_model_as_the_tokenizer_encodes_it(tmp_path, llama, monkeypatch, saved):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 300)
    assert delivered(tiny.write_job(tmp_path, llama, saved)) == plain.encode(llama, ODD_ROWS)


def test_truncation_and_padding_saved_in_a_tokenizer_are_ignored(tmp_path, llama):
    model = tiny.save_model(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=9, pad_id=5)
    tokenizer.backend_tokenizer.save(str(model / "tokenizer.json"))
    assert delivered(tiny.write_job(tmp_path, model, ODD_ROWS)) == plain.encode(llama, ODD_ROWS)


def test_an_overlength_row_of_megabytes_is_excluded_whole_and_recorded(tmp_path, llama):
    long = tiny.row("long", "é" + " cat" * 700_000, metadata={"b": 1, "a": "ü"})
    rows = [*tiny.rows(2), long, tiny.row("fits", "x" * 20, "y" * 9), tiny.row("over", "x" * 21, "y" * 9)]
    job = tiny.write_job(tmp_path, llama, rows, data={"overlength": "exclude", "max_seq_len": 30})
    assert delivered(job) == plain.encode(llama, [*rows[:2], rows[3]])
    first, second = map(json.loads, sessions.plan(job).data.rejections)
    [(tokens, prompt_tokens)] = plain.encode(llama, [long])
    content = json.dumps(long, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    assert second["id"] == "over"
    assert first == {
        "id": "long",
        "reason": "overlength",
        "encoded_tokens": len(tokens),
        "max_tokens": 30,
        "prompt_tokens": prompt_tokens,
        "target_tokens": len(tokens) - prompt_tokens,
        "content_sha256": hashlib.sha256(content).hexdigest(),
    }


def test_a_manifest_that_changes_after_its_pin_was_checked_is_refused(tmp_path):
    path = tmp_path / "train.jsonl"
    opened = manifest.open_manifest("train", ManifestPin(**tiny.write_manifest(path, [tiny.row("a")])), Path("job"))
    tiny.write_manifest(path, [tiny.row("b")])
    with pytest.raises(ManifestError, match="changed after its pin was checked"):
        opened.chunks[0].lines()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(min_size=1), min_size=1, max_size=12), st.integers(1, 400), st.sampled_from([b"\n", b"\r\n"]))
def test_chunks_hold_every_row_once_with_its_line_number(tmp_path, monkeypatch, texts, size, newline):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", size)
    content = lines(tiny.row(str(n), text) for n, text in enumerate(texts, 1)).replace(b"\n", newline)
    opened = manifest.open_manifest("train", ManifestPin(**tiny.write_manifest(tmp_path / "t", content)), Path("job"))
    numbered = [pair for chunk in opened.chunks for pair in enumerate(chunk.lines(), chunk.first_line)]
    assert [(number, parse_row(row, "train").prompt) for number, row in numbered] == list(enumerate(texts, 1))


@pytest.mark.skipif("TRUETUNE_TEST_DATA" not in os.environ, reason="needs TRUETUNE_TEST_DATA")
def test_all_of_gsm8k_is_counted_as_the_tokenizer_counts_it(cli, tmp_path):
    model, rows = "HuggingFaceTB/SmolLM2-135M", gsm8k.rows()
    encoded = plain.encode(model, rows)
    report = " ".join(cli("check", tiny.write_job(tmp_path, model, rows, lora={})).stdout.split())
    assert f"examples 7473 tokens {sum(len(tokens) for tokens, _ in encoded)} " in report
    assert f"supervised tokens {sum(len(tokens) - start for tokens, start in encoded)} " in report
    assert "134.52M parameters + 4.88M trainable" in report
