from dataclasses import replace
from pathlib import Path

import pytest

from tests import tiny
from truetune.data.encoder import Encoder
from truetune.data.manifest import open_manifest
from truetune.data.token_cache import TokenCache
from truetune.data.tokens import tokenise
from truetune.errors import ManifestError
from truetune.job.schema import ManifestPin

ENCODER = Encoder.of(tiny.tokenizer(), tiny.VOCABULARY, 64)


def chunk_of(rows):
    [chunk] = open_manifest("train", ManifestPin(**tiny.write_manifest(Path("t.jsonl"), rows)), None).chunks
    return chunk


def test_a_table_is_reused_only_for_the_same_rows_and_settings():
    chunk = chunk_of([*tiny.rows(5), tiny.row("x", metadata={"derived_split": "train"})])
    expected = tokenise(chunk, ENCODER)
    assert [TokenCache.of(ENCODER, "cache").table(chunk) for _ in "12"] == [(expected, False), (expected, True)]
    for change in ({"max_seq_len": 9}, {"eos_id": 319}):
        table, reused = TokenCache.of(replace(ENCODER, **change), "cache").table(chunk)
        assert not reused
        assert table != expected
    with pytest.raises(ManifestError, match="derived_split"):
        TokenCache.of(ENCODER, "cache").table(replace(chunk, split="val"))
    assert not TokenCache.of(ENCODER, "cache").table(chunk_of(tiny.rows(6)))[1]


@pytest.mark.parametrize("damage", [lambda whole: b"", lambda whole: whole[:-40] + b"\7" + whole[-39:]])
def test_a_damaged_table_is_made_again(damage):
    chunk, cache = chunk_of(tiny.rows(5)), TokenCache.of(ENCODER, "cache")
    expected, _ = cache.table(chunk)
    [file] = Path("cache").rglob("*.arrow")
    file.write_bytes(damage(file.read_bytes()))
    assert [cache.table(chunk) for _ in "12"] == [(expected, False), (expected, True)]


def test_a_cache_that_cannot_be_written_changes_nothing():
    chunk = chunk_of(tiny.rows(5))
    assert TokenCache.of(ENCODER, "t.jsonl").table(chunk) == (tokenise(chunk, ENCODER), False)
