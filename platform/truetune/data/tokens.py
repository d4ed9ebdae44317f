"""A chunk of a manifest into a table of tokens, one table row for each line."""

import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
from tokenizers import Tokenizer

from truetune.data.manifest import Chunk, Manifest
from truetune.data.rows import Row, parse_row
from truetune.data.strict_json import RowError
from truetune.errors import ManifestError, quote

# What the driver sees of a row: lengths and hashes.
INDEX_SCHEMA = pa.schema(
    [
        ("length", pa.int32()),
        ("supervised_count", pa.int32()),
        ("id_hash", pa.binary(16)),
        ("prompt_hash", pa.binary(16)),
        ("example_hash", pa.binary(16)),
        ("rejection", pa.string()),  # an overlength row's line in rejections.jsonl, else null
    ]
)
EXAMPLE_SCHEMA = pa.schema(
    [("id", pa.string()), ("tokens", pa.list_(pa.int32())), ("supervised", pa.list_(pa.bool_()))]
)
TABLE_SCHEMA = pa.unify_schemas([INDEX_SCHEMA, EXAMPLE_SCHEMA])


@dataclass(frozen=True)
class Encoder:
    """A tokenizer in a form that a task can use without importing transformers or torch."""

    tokenizer_json: str
    split_special_tokens: bool
    eos_id: int
    vocab_size: int  # the model's, which may be smaller than the tokenizer's
    max_seq_len: int


@functools.lru_cache(maxsize=1)
def _tokenizer(encoder: Encoder) -> Tokenizer:
    tokenizer = Tokenizer.from_str(encoder.tokenizer_json)
    # A saved tokenizer can carry settings that would cut, pad or randomise examples.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    tokenizer.encode_special_tokens = encoder.split_special_tokens
    return tokenizer


def tokenise(chunk: Chunk, encoder: Encoder) -> pa.Table:
    """Validates and tokenises every line."""
    rows: list[Row] = []
    records: list[dict[str, object]] = []
    try:
        for place, line in enumerate(chunk.lines()):  # noqa: B007 - the handler reads `place`
            rows.append(parse_row(line, chunk.split))
        texts = [text for row in rows for text in (row.prompt, row.target)]
        encoded = _tokenizer(encoder).encode_batch_fast(texts, add_special_tokens=False)
        for place, row in enumerate(rows):
            records.append(_record(row, encoded[2 * place].ids, encoded[2 * place + 1].ids, encoder))
    except RowError as error:
        raise ManifestError(f"{chunk.path} line {chunk.first_line + place}: {error}") from None
    return pa.Table.from_pylist(records, TABLE_SCHEMA)


def tokenise_all(manifest: Manifest, encoder: Encoder) -> Iterator[pa.Table]:
    """Every chunk in turn, in this process."""
    return (tokenise(chunk, encoder) for chunk in manifest.chunks)


def _record(row: Row, prompt: list[int], target: list[int], encoder: Encoder) -> dict[str, object]:
    _check("prompt", prompt, encoder)
    _check("target", target, encoder)
    target = [*target, encoder.eos_id]
    length = len(prompt) + len(target)
    prompt_hash = _hash(row.prompt.encode())
    record: dict[str, object] = {
        "length": length,
        "supervised_count": len(target),
        "id_hash": _hash(row.id.encode()),
        "prompt_hash": prompt_hash,
        "example_hash": _hash(prompt_hash + row.target.encode()),
        "id": row.id,
    }
    if length <= encoder.max_seq_len:
        return record | {
            "tokens": prompt + target,
            "supervised": [False] * len(prompt) + [True] * len(target),
        }
    rejection = {
        "id": row.id,
        "reason": "overlength",
        "encoded_tokens": length,
        "max_tokens": encoder.max_seq_len,
        "prompt_tokens": len(prompt),
        "target_tokens": len(target),
        "content_sha256": row.content_sha256,
    }
    return record | {"rejection": json.dumps(rejection)}


def _check(field: str, tokens: list[int], encoder: Encoder) -> None:
    if not tokens:
        raise RowError(f"the {field} encodes to no token. Fill it in or delete the row.")
    if encoder.eos_id in tokens:
        eos = _tokenizer(encoder).id_to_token(encoder.eos_id)
        raise RowError(f"the {field} holds the EOS token {quote(eos)}. Delete it: one is appended for you.")
    if max(tokens) >= encoder.vocab_size:
        token = _tokenizer(encoder).id_to_token(max(tokens))
        raise RowError(
            f"the {field} holds the token {quote(token)} (id {max(tokens)}), but the model has only "
            f"{encoder.vocab_size} embeddings. Delete the token, or use a model that fits its tokenizer."
        )


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
