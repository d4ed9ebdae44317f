import json
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

import truetune
from tests import chat_shapes, tiny
from truetune.data.manifest import open_manifest
from truetune.data.tokenize.cache import TokenCache, source_files
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.tables import tokenise
from truetune.errors import ManifestError
from truetune.job.schema import ManifestPin

TOKENIZER = RowTokenizer.of(tiny.tokenizer(), tiny.VOCABULARY, 64)


def chunk_of(rows):
    [chunk] = open_manifest("train", ManifestPin(**tiny.write_manifest(Path("t.jsonl"), rows)), None).chunks
    return chunk


def cached(cache, chunk):
    """Returns a chunk's table, and whether the cache's files stayed as they were."""

    def files():
        return {(file, file.stat().st_ino) for file in Path("cache").rglob("*.arrow")}

    before = files()
    return cache.table(chunk), files() == before


def test_a_table_is_reused_only_for_the_same_rows_and_settings():
    chunk = chunk_of([*tiny.rows(5), tiny.row("x", metadata={"derived_split": "train"})])
    expected = tokenise(chunk, TOKENIZER)
    assert [cached(TokenCache.of(TOKENIZER, "cache"), chunk) for _ in "12"] == [(expected, False), (expected, True)]
    for change in ({"max_seq_len": 9}, {"eos_id": 319}):
        table, reused = cached(TokenCache.of(replace(TOKENIZER, **change), "cache"), chunk)
        assert not reused
        assert table != expected
    with pytest.raises(ManifestError, match="derived_split"):
        TokenCache.of(TOKENIZER, "cache").table(replace(chunk, split="val"))
    assert not cached(TokenCache.of(TOKENIZER, "cache"), chunk_of(tiny.rows(6)))[1]


@pytest.mark.parametrize("damage", [lambda whole: b"", lambda whole: whole[:-40] + b"\7" + whole[-39:]])
def test_a_damaged_table_is_made_again(damage):
    chunk, cache = chunk_of(tiny.rows(5)), TokenCache.of(TOKENIZER, "cache")
    expected = cache.table(chunk)
    [file] = Path("cache").rglob("*.arrow")
    file.write_bytes(damage(file.read_bytes()))
    assert [cached(cache, chunk) for _ in "12"] == [(expected, False), (expected, True)]


def test_a_cache_that_cannot_be_written_changes_nothing():
    chunk = chunk_of(tiny.rows(5))
    assert TokenCache.of(TOKENIZER, "t.jsonl").table(chunk) == tokenise(chunk, TOKENIZER)


def test_the_key_covers_all_code_that_makes_a_table():
    chats = [tiny.chat_row("c", chat_shapes.user("the"), chat_shapes.assistant(" cat"))]
    tokenizer = RowTokenizer.of(chat_shapes.tokenizer(chat_shapes.CHATML), 340, 64)
    chunk, called = chunk_of([*tiny.rows(2), tiny.text_row("x", "a cat " * 50), *chats]), set()
    sys.setprofile(lambda frame, *_: called.add(Path(frame.f_code.co_filename)))
    try:
        tokenise(chunk, tokenizer)
    finally:
        sys.setprofile(None)
    ours = {path for path in called if Path(truetune.__file__).parent in path.parents}
    assert len(ours) > 6
    assert {path for path in ours if path.parent.name != "storage" and path.stem != "errors"} <= set(source_files())


def test_tokens_and_masks_do_not_change_by_accident():
    """If this fails, stopped runs get other masks. If that is meant, raise the teacher cache's CHAT_MASKS too."""
    turns = [chat_shapes.user("the dog"), chat_shapes.assistant(" a cat")] * 2
    rows = [*tiny.rows(3), tiny.text_row("x", "a cat " * 50), tiny.chat_row("c", *turns)]
    templates = chat_shapes.CHATML, chat_shapes.LLAMA, chat_shapes.GEMMA
    tokenizers = [
        replace(RowTokenizer.of(chat_shapes.tokenizer(each), 340, 200), whole_pairs=False) for each in templates
    ]
    tables = [tokenise(chunk_of(rows), each) for each in tokenizers]
    made = json.dumps([table.select(["tokens", "supervised"]).to_pydict() for table in tables])
    assert zlib.crc32(made.encode()) == 1440729071
