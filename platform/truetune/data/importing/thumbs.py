"""Turns rows with a thumb up or down into feedback rows, and pairs good and bad answers to one prompt."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from truetune.data.importing.feedback import as_thumb
from truetune.data.importing.fields import key_in
from truetune.data.importing.layouts import Fields
from truetune.data.importing.source_row import Notes
from truetune.data.randomness import digest
from truetune.data.rows import CHAT, FEEDBACK, PAIR, PREFERENCE, Row, parse_row
from truetune.data.strict_json import RowError, canonical
from truetune.errors import InputError, counted, quote

COLUMNS = ("label", "kto_tag")  # TRL's and LLaMA-Factory's


def known_column(sample: Sequence[dict[str, Any]]) -> str | None:
    """Returns the column in which a file's first rows say true or false of each answer, if some say false."""
    for name in COLUMNS:
        said = {str(values.get(key_in(values, name) or "")).strip().casefold() for values in sample}
        if "false" in said and said <= {"true", "false"}:
            return name
    return None


def as_feedback(fields: Fields, column: str, value: Any) -> Fields:
    """Returns a pair's or a conversation's fields as a feedback row's. The thumb is on the last answer."""
    if (good := as_thumb(value)) is None:
        raise RowError(
            f"{quote(column)} is {quote(value)}, which is no thumb. Make it true or false, 1 or 0, up or down, or "
            "good or bad."
        )
    if fields["schema_version"] == PAIR:
        return {"schema_version": FEEDBACK, "prompt": fields["prompt"], "answer": fields["target"], "good": good}
    if fields["schema_version"] != CHAT:
        raise RowError("a thumb is on one answer, and the row has none, or two. Name --prompt and --target.")
    messages = fields["messages"]
    start = max((place + 1 for place, each in enumerate(messages) if each["role"] == "user"), default=0)
    tools = {"tools": fields["tools"]} if "tools" in fields else {}
    return {"schema_version": FEEDBACK, "prompt": messages[:start], "answer": messages[start:], "good": good} | tools


def paired(rows: Iterable[Row], id_prefix: str, notes: Notes) -> Iterator[Row]:
    """Yields preference rows, so many for each prompt that each of its good and its bad answers is in one."""
    by_prompt: dict[bytes, dict[bool, dict[bytes, Row]]] = {}
    for row in rows:
        if row.good is None:
            raise InputError("--pairs: the rows have no thumbs to pair by. Name their column with --feedback.")
        asked = canonical({name: row.fields.get(name) for name in ("prompt", "tools")})
        sides = by_prompt.setdefault(asked, {True: {}, False: {}})
        sides[row.good].setdefault(canonical({"answer": row.fields["answer"]}), row)
    unpaired = 0
    for sides in by_prompt.values():
        good, bad = ([row for text, row in sides[x].items() if text not in sides[not x]] for x in (True, False))
        unpaired += not (good and bad)
        for chosen, rejected in islice(zip(cycle(good), cycle(bad)), max(len(good), len(bad))):
            fields = {name: value for name, value in chosen.fields.items() if name not in ("answer", "good")}
            fields |= {
                "schema_version": PREFERENCE,
                "id": id_prefix + digest(chosen.fields["id"], rejected.fields["id"])[:16],
            }
            fields |= {"chosen": chosen.fields["answer"], "rejected": rejected.fields["answer"]}
            yield parse_row(json.dumps(fields).encode(), None)
    if unpaired == len(by_prompt):
        raise InputError("--pairs: no prompt has both a good and a bad answer. Leave it out, and train with kto.")
    if unpaired:
        both = "both a good answer and a different bad one"
        notes.warn("unpaired", f"No pair was made for {counted(unpaired, 'prompt')} without {both}.")
