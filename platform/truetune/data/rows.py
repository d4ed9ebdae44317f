"""Parses and validates one row of a manifest: a pair, a conversation, plain text, a preference, feedback or a prompt.

A manifest may also hold placeholders, which `truetune forget` leaves in the place of rows.
"""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from truetune.data.conversation import Conversation, as_context, parse_conversation
from truetune.data.images.parts import image_parts, resolved
from truetune.data.strict_json import RowError, canonical, kind, parse_object
from truetune.errors import nearest, quote
from truetune.job.schema import Split
from truetune.storage.location import Location

PAIR, CHAT, TEXT = "barun-sft-example-v1", "truetune-chat-v1", "truetune-text-v1"
PREFERENCE, PROMPT, FEEDBACK = "truetune-preference-v1", "truetune-prompt-v1", "truetune-feedback-v1"
FIELDS = {PAIR: ("prompt", "target"), CHAT: ("messages", "tools"), TEXT: ("text",)}
FIELDS |= {PREFERENCE: ("prompt", "chosen", "rejected", "tools"), PROMPT: ("prompt", "tools")}
FIELDS |= {FEEDBACK: ("prompt", "answer", "good", "tools")}
NEEDS = {PAIR: '"id", "prompt" and "target"', CHAT: '"id" and "messages"', TEXT: '"id" and "text"'}
NEEDS |= {PREFERENCE: '"id", "prompt", "chosen" and "rejected"', PROMPT: '"id" and "prompt"'}
NEEDS |= {FEEDBACK: '"id", "prompt", "answer" and "good"'}
FORGOTTEN = "truetune-forgotten-v1"
PLACEHOLDER = {"schema_version": FORGOTTEN}  # the whole of such a row
_TELLING = {"good": FEEDBACK, "chosen": PREFERENCE, "messages": CHAT, "text": TEXT}
LONGEST_LABEL = 200
HELD_OUT = ("eval", "evaluation", "final_eval", "test")
DERIVED_SPLITS = {"train": ("train",), "val": ("dev", "val", "validation")}


@dataclass(frozen=True)
class Row:
    """A validated manifest row. Plain text is a `target` with no `prompt`; a chat row has only its `conversation`.

    A preference row is the pair or the conversation of its chosen answer, with that of the `rejected` one beside it.
    A prompt alone is a pair with an empty `target`, or a conversation that awaits its answer. A feedback row is a
    pair or a conversation that says whether its answer is `good`.
    """

    id: str
    prompt: str | None
    target: str
    fields: dict[str, Any] = field(default_factory=dict, repr=False)  # as they are in the file
    conversation: Conversation | None = None
    rejected: "Row | None" = None
    image_paths: dict[str, str] = field(default_factory=dict, compare=False)  # absolute, by the images' hashes

    @property
    def metadata(self) -> dict[str, Any]:
        return self.fields.get("metadata", {})

    @property
    def is_prompt(self) -> bool:
        return self.fields.get("schema_version") == PROMPT

    @property
    def good(self) -> bool | None:
        return self.fields.get("good")

    @property
    def is_forgotten(self) -> bool:
        """Whether it is a placeholder, which has no id and no content."""
        return self.fields == PLACEHOLDER

    @property
    def is_text(self) -> bool:
        return self.prompt is None and not self.conversation

    @property
    def content_sha256(self) -> str:
        return hashlib.sha256(canonical(self.fields)).hexdigest()


def parse_row(line: bytes, split: Split | None, folder: Location | None = None) -> Row:
    """Returns a line's row. Held-out rows are refused, unless there is no `split`, as in an evaluation.

    `folder` is the manifest's, at which the paths of images start.
    """
    row = _parse(line, split)
    if not (row.conversation and (parts := list(image_parts(row.fields)))):
        return row
    paths = {part["sha256"]: resolved(part["path"], folder) for part in parts}
    return replace(row, image_paths=paths, rejected=row.rejected and replace(row.rejected, image_paths=paths))


def _parse(line: bytes, split: Split | None) -> Row:
    row = parse_object(line)
    if b"\\ud" in line or b"\\uD" in line:
        canonical(row)  # refuses a lone surrogate
    version = _string(row, "schema_version")
    if version == FORGOTTEN:
        if row != PLACEHOLDER:
            raise RowError("a forgotten row's placeholder has only its schema_version. Delete its other fields.")
        return Row("", None, "", row)
    if version not in FIELDS:
        raise RowError(f"schema_version is {quote(version)}. This release reads only {', '.join(FIELDS)}.")
    known = ("schema_version", "id", *FIELDS[version], "metadata")
    for name in row:
        if name not in known:
            fix = f'Did you mean "{match}"?' if (match := nearest(name, known)) else "Move it into metadata."
            for other in (other for other, names in reversed(FIELDS.items()) if name in names):
                fix = f'It belongs to the schema_version "{other}".'
            raise RowError(f"unknown field {quote(name)}. {fix}")
    if not _string(row, "id").strip():
        raise RowError("id is blank. Give each row its own id.")
    _check_metadata(row.get("metadata", {}), split)
    if version == PAIR:
        return Row(row["id"], _string(row, "prompt"), _string(row, "target"), row)
    if version == PREFERENCE:
        return _preference(row)
    if version == PROMPT:
        return _prompt(row)
    if version == FEEDBACK:
        return _feedback(row)
    if version == TEXT:
        return Row(row["id"], None, _string(row, "text"), row)
    return Row(row["id"], None, "", row, parse_conversation(_required(row, "messages"), row.get("tools")))


def _prompt(row: dict[str, Any]) -> Row:
    if isinstance(prompt := _required(row, "prompt"), list):
        return Row(row["id"], None, "", row, parse_conversation(prompt, row.get("tools"), is_prompt=True))
    if row.get("tools"):
        raise RowError("a prompt that is a string has no place for tools. Make it an array of messages.")
    return Row(row["id"], _string(row, "prompt"), "", row)


def label_in(row: Row) -> str:
    """Returns the label that is a pair's target, or a conversation's last answer."""
    if row.fields["schema_version"] not in (PAIR, CHAT):
        raise RowError("the row is no pair or conversation, so it has no label", "Give it a prompt and a target.")
    chat = row.conversation
    label = (chat.messages[len(chat.last_prompt.messages)]["content"] if chat else row.target).strip()
    if not (label and label.isprintable() and len(label) <= LONGEST_LABEL):
        raise RowError(
            f"the target {quote(label)} is no label", f"Make it one line of up to {LONGEST_LABEL} characters."
        )
    return label


def _feedback(row: dict[str, Any]) -> Row:
    if not isinstance(_required(row, "good"), bool):
        raise RowError(f"good is {quote(row['good'])}. Make it true or false.")
    parts = [_required(row, name) for name in ("prompt", "answer")]
    if all(isinstance(part, list) for part in parts):
        return Row(row["id"], None, "", row, _answered(row, "answer"))
    if any(isinstance(part, list) for part in parts) or row.get("tools"):
        raise RowError("prompt and answer must both be strings, with no tools; or both be arrays of messages.")
    return Row(row["id"], _string(row, "prompt"), _string(row, "answer"), row)


def _preference(row: dict[str, Any]) -> Row:
    parts = [_required(row, name) for name in ("prompt", "chosen", "rejected")]
    if all(isinstance(part, list) for part in parts):
        chosen, rejected = (Row(row["id"], None, "", row, _answered(row, name)) for name in ("chosen", "rejected"))
    elif any(isinstance(part, list) for part in parts) or row.get("tools"):
        raise RowError("prompt, chosen and rejected must all be strings, with no tools; or all be arrays of messages.")
    else:
        prompt = _string(row, "prompt")
        chosen, rejected = (Row(row["id"], prompt, _string(row, name), row) for name in ("chosen", "rejected"))
    if chosen == rejected:
        raise RowError("chosen and rejected are the same, so the pair teaches nothing. Delete the row.")
    return replace(chosen, rejected=rejected)


def _answered(row: dict[str, Any], name: str) -> Conversation:
    """Returns the prompt's messages, of which none is learned, followed by those of one answer."""
    prompt, answer = row["prompt"], row[name]
    if not prompt:
        raise RowError("prompt is empty. Move the messages that come before the answer into it.")
    if not answer or (isinstance(answer[0], dict) and answer[0].get("role") != "assistant"):
        raise RowError(f"{name} must begin with the assistant's message. Keep the messages before it in prompt alone.")
    try:
        return parse_conversation(as_context(prompt) + answer, row.get("tools"))
    except RowError as error:
        raise RowError(f"in prompt followed by {name}, {error}") from None


def _required(row: dict[str, Any], name: str) -> Any:
    if name not in row:
        version = row.get("schema_version") or next((kind for key, kind in _TELLING.items() if key in row), PAIR)
        fix = ""
        if name == "schema_version":
            fix = " `truetune data import` makes a manifest of another file."
        elif name == "target":
            fix = f' For a prompt alone, the schema_version is "{PROMPT}".'
        raise RowError(
            f'the field "{name}" is missing. A row needs "schema_version": "{version}", {NEEDS[version]}.{fix}'
        )
    return row[name]


def _string(row: dict[str, Any], name: str) -> str:
    if not isinstance(_required(row, name), str):
        raise RowError(f"{name} is {kind(row[name])}. Make it a string.")
    if not row[name]:
        raise RowError(f"{name} is empty. Fill it in or delete the row.")
    return row[name]


def _check_metadata(metadata: Any, split: Split | None) -> None:
    if not isinstance(metadata, dict):
        raise RowError(f"metadata is {kind(metadata)}. Make it an object or leave it out.")
    for name in ("source_split", "derived_split"):
        if name not in metadata:
            continue
        value = metadata[name]
        if not isinstance(value, str):
            raise RowError(f"metadata.{name} is {kind(value)}. Make it a string or leave it out.")
        word = value.strip().casefold()
        if split and word in HELD_OUT:
            raise RowError(f"metadata.{name} is {quote(value)}, which is held-out data. Delete the row.")
        if split and name == "derived_split" and word not in DERIVED_SPLITS[split]:
            raise RowError(
                f"metadata.derived_split is {quote(value)}, but the {split} manifest takes only "
                f"{' or '.join(DERIVED_SPLITS[split])}. Move the row to the manifest it belongs in."
            )
