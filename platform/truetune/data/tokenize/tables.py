"""Tokenises a manifest's chunk into an Arrow table, with a row for each example."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import pyarrow as pa

from truetune.data.examples import Example, ExampleImage, with_image_ids
from truetune.data.manifest import Chunk
from truetune.data.prefixes import DEPTHS, prefix_marks
from truetune.data.rows import CHAT, PAIR, TEXT, Row, label_in, parse_row
from truetune.data.strict_json import RowError, canonical
from truetune.data.tokenize.question import Question
from truetune.data.tokenize.row_tokenizer import ChatExample, RowTokenizer
from truetune.errors import nearest, quote

TokenRow = dict[str, Any]  # one table row
KINDS = [PAIR, CHAT, TEXT]  # a preference row or a prompt alone counts as a pair or a conversation
STAND_IN = {"content": "Yes"}  # a dummy answer, added to a prompt to see where the chat template starts an answer
# Tokenising a text whole takes about 150 bytes for each character. So a text of over HUGE characters is first counted
# in pieces of PIECE characters, to see whether it is far too long.
HUGE = 2**18
PIECE = 2**14
NO_TARGET = (
    "the row is a prompt alone, and there is no target to learn. Have a teacher write one with `truetune data "
    "generate`, or train on the model's own answers with distill.on_policy or grpo."
)
SEVERAL_TURNS = (
    "an answer has several turns, and the chat template rewrites a turn once another follows it, so they aren't one "
    "sequence. Move all but the last into prompt."
)

# What the driver sees of a row: lengths and hashes.
INDEX_SCHEMA = pa.schema(
    [
        ("starts_line", pa.bool_()),  # false for a line's later examples
        ("kind", pa.int8()),  # the index of its schema_version in KINDS
        ("length", pa.int32()),  # in a preference pair, of the longer sequence
        ("supervised_count", pa.int32()),
        ("other_length", pa.int32()),  # in a pair, the tokens that the shorter sequence adds; else null
        ("rejected_count", pa.int32()),  # in a pair, the rejected answer's supervised tokens; else null
        ("id_hash", pa.binary(16)),
        ("prompt_hash", pa.binary(16)),
        ("example_hash", pa.binary(16)),
        ("content", pa.binary(16)),  # a hash of all that a worker gets of the example
        ("marks", pa.binary(4 * len(DEPTHS))),
        ("rejection", pa.string()),  # an overlength row's line in rejections.jsonl, else null
        ("question", pa.string()),  # a `Question` as JSON if the model writes its own answers; else null
        ("good", pa.bool_()),  # null except in a feedback row
        ("first_image", pa.uint64()),  # a hash of it; null if there is none
        ("images", pa.string()),  # each `ExampleImage`, as JSON; null if there are none
    ]
)
# What a worker needs of a row.
EXAMPLE_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("metadata", pa.string()),  # the row's, as JSON; null if it has none
        ("question", pa.string()),
        ("images", pa.string()),
        ("good", pa.bool_()),
        ("rejected_images", pa.string()),
        ("rejected_tokens", pa.list_(pa.int32())),  # null except in a preference pair
        ("rejected_mask", pa.binary()),
        ("tokens", pa.list_(pa.int32())),
        ("supervised", pa.list_(pa.bool_())),
    ]
)
TABLE_SCHEMA = pa.unify_schemas([INDEX_SCHEMA, EXAMPLE_SCHEMA])
_SMALL_COLUMNS = [
    name for name in EXAMPLE_SCHEMA.names if not name.endswith(("supervised", "images")) and name != "tokens"
]
HASHES = ("id_hash", "prompt_hash", "example_hash")
FORGOTTEN_ROW: TokenRow = {"starts_line": True, "length": 0} | dict.fromkeys(HASHES, bytes(16))


def tokenise(chunk: Chunk, tokenizer: RowTokenizer) -> pa.Table:
    """Validates and tokenises every line of a chunk, and returns its token table."""
    rows: list[Row] = []
    token_rows: list[TokenRow] = []
    try:
        for position, line in enumerate(chunk.lines()):  # noqa: B007 - the handler reads `position`
            rows.append(parse_row(line, chunk.split, chunk.folder))
        encoded = encode_rows(rows, tokenizer)
        for position in range(len(rows)):  # noqa: B007
            token_rows += next(encoded)
    except RowError as error:
        raise error.at(f"{chunk.path} line {chunk.first_line + position}") from None
    return _table(token_rows)


def encode_rows(rows: Sequence[Row], tokenizer: RowTokenizer) -> Iterator[list[TokenRow]]:
    """Yields the table rows of each manifest row. An invalid row raises RowError only when it is reached."""
    if tokenizer.episode_tools:
        rows = [_with_tools(row, list(tokenizer.episode_tools)) for row in rows]
    too_long = {id(row): found for row in rows if (found := _huge_rejection(row, tokenizer))}
    # The texts of all pairs and plain rows are tokenised in one batch, and `take` hands them out in the same order.
    sides = [
        side
        for row in rows
        if id(row) not in too_long
        for side in (row, row.rejected)
        if side and not side.conversation
    ]
    texts = [text for side in sides for text in (side.prompt, side.target) if text]
    by_student = tokenizer.encode(texts)
    by_teacher = tokenizer.teacher.encode(texts) if tokenizer.teacher else by_student
    encoded = zip(by_student, by_teacher, strict=True)

    def take(field: str) -> list[int]:
        """Returns the next text's tokens, once they are checked. `field` names the text in an error."""
        tokens, teachers = next(encoded)
        tokenizer.check(field, tokens, teachers)
        return tokens

    def sequences(row: Row) -> list[ChatExample]:
        """Returns the tokens and mask of each sequence in a row. Only a conversation can have several."""
        if row.conversation:
            return tokenizer.encode_conversation(row.conversation, row.image_paths)
        prompt = take("prompt")
        target = take("target") if row.target else []
        if tokenizer.whole_pairs and not target:
            prompt = prompt if tokenizer.bos_id is None else [tokenizer.bos_id, *prompt]
        elif tokenizer.whole_pairs:
            prompt, target = whole_pair(str(row.prompt), row.target, tokenizer)
        tokens, mask = _with_mask(prompt, [*target, tokenizer.eos_id])
        return [ChatExample(tokens, bytearray(mask))]

    for row in rows:
        if row.is_forgotten:
            yield [FORGOTTEN_ROW]
            continue
        exact_prompt = _exact_prompt_hash(row)
        if id(row) in too_long:
            example_hash = _hash(exact_prompt + _content(row))
            token_rows = [too_long[id(row)]]
        elif tokenizer.episode_tools is not None and not row.conversation:
            raise RowError("an episode is a conversation, and the row's prompt is a string", "Import it with --chat.")
        elif tokenizer.head and row.image_paths:
            raise RowError(
                "the row has an image, which a model with a head for labels or scores isn't shown", "Leave it out."
            )
        elif tokenizer.prompts_only:
            example_hash = _hash(exact_prompt + _content(row))
            token_rows = [_prompt_row(row, sequences, tokenizer)]
        elif row.is_prompt:
            raise RowError(NO_TARGET)
        elif tokenizer.head and tokenizer.head.labels:
            example_hash = _hash(exact_prompt + _content(row))
            token_rows = [_label_row(row, sequences, tokenizer)]
        elif row.is_text:
            example_hash = exact_prompt
            token_rows = list(_windows(row, [*take("text"), tokenizer.eos_id], tokenizer))
        elif row.rejected:
            example_hash = _hash(exact_prompt + _hash(_content(row)) + _content(row.rejected))
            token_rows = [_preference_row(row, sequences(row), sequences(row.rejected), tokenizer)]
        else:
            example_hash = _hash(exact_prompt + _content(row))
            token_rows = _rows_of(row, sequences(row), tokenizer)
        common = {
            "id_hash": id_hash(row.id),
            "prompt_hash": subject_hash(row),
            "example_hash": example_hash,
            "metadata": json.dumps(row.metadata) if row.metadata else None,
            "good": row.good,
            "kind": KINDS.index(_kind(row)),
        }
        for position, token_row in enumerate(token_rows):
            token_row.update(common, starts_line=position == 0)
        yield token_rows


def _with_tools(row: Row, tools: list[dict[str, Any]]) -> Row:
    """Returns the row with the tools that can be run, in place of any that it lists."""
    if not row.conversation:
        return row
    rejected = row.rejected and _with_tools(row.rejected, tools)
    return replace(row, conversation=replace(row.conversation, tools=tools), rejected=rejected)


def _kind(row: Row) -> str:
    if row.conversation:
        return CHAT
    return TEXT if row.prompt is None else PAIR


def id_hash(row_id: str) -> bytes:
    return _hash(row_id.encode())


def prompt_hash(row: Row) -> bytes:
    """Returns the hash of a row's prompt, ignoring letter case and leading or trailing whitespace."""

    def plain(text: str) -> str:
        return text.strip().casefold()

    if chat := row.conversation:
        opening = [message | {"content": plain(message["content"])} for message in chat.opening]
        return _hash(b"\xfe" + canonical({"messages": opening, "tools": chat.tools}))
    return _hash(b"\xff" + plain(row.target).encode() if row.prompt is None else plain(row.prompt).encode())


def subject_hash(row: Row) -> bytes:
    """Returns the hash of what a row asks about: its images if it has any, and else its prompt.

    Rows with the same subject aren't independent, so a figure leaves out those whose subject was trained on.
    """
    return _hash(b"\xfd" + "".join(sorted(row.image_paths)).encode()) if row.image_paths else prompt_hash(row)


def _exact_prompt_hash(row: Row) -> bytes:
    """Returns the hash of a pair's prompt, a conversation's opening or a plain text, exactly as it is written.

    An opening and a text are each prefixed with a byte that UTF-8 never has, so the three kinds can't collide.
    """
    if chat := row.conversation:
        return _hash(b"\xfe" + canonical({"messages": chat.opening, "tools": chat.tools}))
    return _hash(b"\xff" + row.target.encode() if row.prompt is None else row.prompt.encode())


def example_of(token_row: TokenRow) -> Example:
    """Returns the example in a table row."""
    alternatives = []
    if token_row.get("rejected_mask"):
        tokens = np.array(token_row["rejected_tokens"])
        mask = _mask(token_row["rejected_mask"])
        images = images_of(token_row.get("rejected_images"))
        alternatives.append(Example(token_row["id"], tokens, mask, shares_prompt=True, images=images))
    loss_inputs = {name: token_row[name] for name in ("question", "teacher_top_k") if token_row.get(name)}
    loss_inputs |= {name: token_row[name] for name in ("good", "place") if token_row.get(name) is not None}
    loss_inputs["metadata"] = json.loads(token_row.get("metadata") or "{}")
    tokens = np.array(token_row["tokens"])
    mask = _mask(token_row["supervised"])
    images = images_of(token_row.get("images"))
    return Example(token_row["id"], tokens, mask, tuple(alternatives), loss_inputs=loss_inputs, images=images)


def images_of(cell: str | None) -> tuple[ExampleImage, ...]:
    """Returns the images in a table's `images` cell."""
    return tuple(ExampleImage(*rest, tuple(grid)) for *rest, grid in json.loads(cell)) if cell else ()  # type: ignore[call-arg]


def _image_columns(images: Sequence[ExampleImage]) -> TokenRow:
    if not images:
        return {}
    return {"images": json.dumps(list(map(astuple, images))), "first_image": int(images[0].sha256[:16], 16) | 1}


def _mask(flags: bytes | list[bool]) -> np.ndarray:
    return np.array(np.frombuffer(flags, bool) if isinstance(flags, bytes) else flags)


def whole_pair(prompt: str, target: str, tokenizer: RowTokenizer) -> tuple[list[int], list[int]]:
    """Returns a pair's prompt tokens, as a transformers pipeline would give them, and the target's that follow."""
    first, second = tokenizer.continuation(prompt, target, "target")
    return (first if tokenizer.bos_id is None else [tokenizer.bos_id, *first]), second


def _table(token_rows: list[TokenRow]) -> pa.Table:
    """Builds the Arrow table. The masks go in as one buffer, which is far faster than as lists."""
    table = pa.Table.from_pylist(token_rows, TABLE_SCHEMA.remove(len(TABLE_SCHEMA) - 1))
    masks = [token_row.get("supervised", b"") for token_row in token_rows]
    offsets = np.cumsum([0, *map(len, masks)], dtype=np.int32)
    tokens = table["tokens"].combine_chunks().flatten().to_numpy()
    if table["images"].null_count < len(table):
        rows = zip(np.split(tokens, offsets[1:-1]), token_rows, strict=True)
        named = np.concatenate([with_image_ids(own, images_of(row.get("images"))) for own, row in rows])
    else:
        named = tokens
    marks = prefix_marks(named, offsets).astype("<u4")
    contents = b"".join(map(_content_hash, token_rows, np.split(tokens, offsets[1:-1])))
    for name, values in {"marks": marks, "content": contents}.items():
        field = TABLE_SCHEMA.field(name)
        column = pa.FixedSizeBinaryArray.from_buffers(field.type, len(table), [None, pa.py_buffer(values)])
        table = table.set_column(TABLE_SCHEMA.get_field_index(name), field, column)
    return table.append_column("supervised", pa.ListArray.from_arrays(offsets, np.frombuffer(b"".join(masks), bool)))


def _content_hash(token_row: TokenRow, tokens: np.ndarray) -> bytes:
    """Returns a hash of an example's EXAMPLE_SCHEMA columns. Its `tokens` come as an array, which is quicker."""
    images = [each.sha256 for name in ("images", "rejected_images") for each in images_of(token_row.get(name))]
    others = repr([*(token_row.get(name) for name in _SMALL_COLUMNS), *images]).encode()
    return _hash(others + b"\0" + token_row.get("supervised", b"") + tokens.tobytes())


def _with_mask(context: list[int], target: list[int]) -> tuple[list[int], bytes]:
    """Returns the context and the target joined, and a mask with a byte for each token: 1 in the target."""
    return context + target, bytes(len(context)) + b"\1" * len(target)


def _example(name: str, tokens: list[int], mask: bytes) -> TokenRow:
    """Returns the table row of an accepted example. `mask` has a byte for each token: 1 where it is supervised."""
    return {"length": len(tokens), "supervised_count": mask.count(1), "id": name, "tokens": tokens, "supervised": mask}


def _example_or_rejection(row: Row, tokens: list[int], mask: bytes, tokenizer: RowTokenizer) -> TokenRow:
    """Returns the table row of a pair or a conversation. These can't be cut, so an overlength one is rejected."""
    if len(tokens) <= tokenizer.max_seq_len:
        return _example(row.id, tokens, mask)
    return _rejection(row, len(tokens), mask.count(1), tokenizer)


def _huge_rejection(row: Row, tokenizer: RowTokenizer) -> TokenRow | None:
    """Returns a rejection if the row has a huge text of over twice max_seq_len tokens, and else None.

    The tokens are counted piece by piece, so that the text is never tokenised whole.
    """
    sides = [_texts(side, tokenizer.prompts_only) for side in (row, row.rejected) if side]
    texts = max(sides, key=lambda some: sum(len(text) for text, _ in some))
    if not any(len(text) > HUGE for text, _ in texts):
        return None
    pieces = (re.findall(rf"(?s).{{1,{PIECE}}}(?= |\Z)|.{{1,{PIECE}}}", text) for text, _ in texts)
    counts = [sum(len(tokenizer.encode([piece])[0]) for piece in some) for some in pieces]
    supervised = 1 + sum(count for count, (_, is_learned) in zip(counts, texts, strict=True) if is_learned)
    return _rejection(row, sum(counts) + 1, supervised, tokenizer) if max(counts) > 2 * tokenizer.max_seq_len else None


def _texts(row: Row, prompts_only: bool) -> list[tuple[str, bool]]:
    """Returns the texts that make a pair's or a conversation's length, each with whether it is an answer."""
    if row.conversation:
        texts = [(each["content"], each["role"] == "assistant") for each in row.conversation.messages]
        texts.append((row.conversation.messages[-1].get("reasoning_content", ""), True))
    else:
        texts = [] if row.prompt is None else [(row.prompt, False), (row.target, True)]
    return [(text, is_answer) for text, is_answer in texts if not (is_answer and prompts_only)]


def _rejection(row: Row, length: int, supervised: int, tokenizer: RowTokenizer) -> TokenRow:
    """Returns the table row of an overlength row. It has no tokens, only lengths and a line for rejections.jsonl."""
    rejection = {
        "id": row.id,
        "reason": "overlength",
        "encoded_tokens": length,
        "max_tokens": tokenizer.max_seq_len,
        "prompt_tokens": length - supervised,
        "target_tokens": supervised,
        "content_sha256": row.content_sha256,
    }
    return {"length": length, "supervised_count": supervised, "id": row.id, "rejection": json.dumps(rejection)}


def _rows_of(row: Row, examples: list[ChatExample], tokenizer: RowTokenizer) -> list[TokenRow]:
    """Returns a pair's or a conversation's table rows. If one of its examples is overlength, the whole is rejected."""
    if row.good is not None and len(examples) > 1:
        raise RowError(SEVERAL_TURNS)
    longest = max(examples, key=lambda example: len(example.tokens))
    if len(longest.tokens) > tokenizer.max_seq_len:
        return [_example_or_rejection(row, longest.tokens, bytes(longest.mask), tokenizer)]
    return [
        _example(f"{row.id}#{n}" if n > 1 else row.id, each.tokens, bytes(each.mask)) | _image_columns(each.images)
        for n, each in enumerate(examples, 1)
    ]


def _prompt_row(row: Row, sequences: Callable[[Row], list[ChatExample]], tokenizer: RowTokenizer) -> TokenRow:
    """Returns the table row of a prompt for the model to answer. It ends in an EOS, as a placeholder for the answer."""
    if row.is_text:
        raise RowError("the row is plain text, which has no prompt to answer. Leave such rows out.")
    answered = row
    if row.is_prompt and row.conversation:
        answered = replace(row, conversation=row.conversation.answered(STAND_IN))
    last = sequences(answered)[-1]
    if row.rejected:
        sequences(row.rejected)  # unused, but its texts have to be taken from the batch and checked
    question = Question.of(
        answered, Example(row.id, np.array(last.tokens), _mask(bytes(last.mask)), images=last.images), tokenizer
    )
    if row.is_prompt:
        question = replace(question, target=[], reference=None)
    tokens = [*question.prompt, tokenizer.eos_id]
    asked = {"question": question.to_json()} | (
        _image_columns(question.images) if len(tokens) <= tokenizer.max_seq_len else {}
    )
    return _example_or_rejection(row, tokens, bytes(len(tokens)), tokenizer) | asked


def _label_row(row: Row, sequences: Callable[[Row], list[ChatExample]], tokenizer: RowTokenizer) -> TokenRow:
    """Returns the table row of a prompt followed by its label's number."""
    assert tokenizer.head
    label, labels = label_in(row), tokenizer.head.labels
    if label not in labels:
        fix = f"Did you mean {quote(match)}?" if (match := nearest(label, labels)) else "Delete the row."
        raise RowError(
            f"the label {quote(label)} is none of the {len(labels)} of training",
            f"{fix} Or train on some rows with it.",
        )
    mask = (last := sequences(row)[-1]).mask
    prompt = last.tokens[: mask.rindex(0, 0, mask.rindex(1)) + 1]
    return _example_or_rejection(row, *_with_mask(prompt, [labels.index(label)]), tokenizer)


def _scored_at_its_end(answered: ChatExample) -> ChatExample:
    """Returns the tokens through the answer's stop token, and then a placeholder for the score as the only target."""
    tokens, mask = _with_mask(answered.tokens[: answered.mask.rindex(1) + 1], [0])
    return ChatExample(tokens, bytearray(mask))


def _preference_row(
    row: Row, chosen: list[ChatExample], rejected: list[ChatExample], tokenizer: RowTokenizer
) -> TokenRow:
    """Returns the one table row of a preference pair, or its rejection if either sequence is overlength."""
    if len(chosen) + len(rejected) > 2:
        raise RowError(SEVERAL_TURNS)
    [first], [second] = chosen, rejected
    if first.tokens == second.tokens:
        raise RowError("chosen and rejected have the same tokens, so the pair teaches nothing. Delete the row.")
    prompt = first.mask.index(1)
    if tokenizer.head:
        first, second = _scored_at_its_end(first), _scored_at_its_end(second)
    shorter, longer = sorted([first, second], key=lambda each: len(each.tokens))
    counts = {
        "other_length": len(shorter.tokens) - (prompt if tokenizer.head else shorter.mask.index(1)),
        "rejected_count": second.mask.count(1),
    }
    if len(longer.tokens) > tokenizer.max_seq_len:
        return _example_or_rejection(row, longer.tokens, bytes(longer.mask), tokenizer) | counts
    both = {"length": len(longer.tokens), "supervised_count": first.mask.count(1) + second.mask.count(1)}
    other: TokenRow = {"rejected_tokens": second.tokens, "rejected_mask": bytes(second.mask)}
    other |= _image_columns(first.images) | {"rejected_images": _image_columns(second.images).get("images")}
    return _example(row.id, first.tokens, bytes(first.mask)) | both | counts | other


def _content(row: Row) -> bytes:
    """Returns the bytes that, with its prompt, identify a row's content: its messages or its target."""
    return canonical({"messages": row.conversation.messages}) if row.conversation else row.target.encode()


def _windows(row: Row, tokens: list[int], tokenizer: RowTokenizer) -> Iterator[TokenRow]:
    """Splits a text into windows that supervise each token once.

    A window opens with BOS, if the model expects one, and the token before the window.
    """
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    start = 0
    number = 1
    while start < len(tokens):
        if start == 0:
            name = row.id
            context = bos or [tokenizer.eos_id]
        else:
            name = f"{row.id}#{number}"
            context = [*bos, tokens[start - 1]]
        end = start + tokenizer.max_seq_len - len(context)
        yield _example(name, *_with_mask(context, tokens[start:end]))
        start = end
        number += 1


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
