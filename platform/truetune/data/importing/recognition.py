"""Recognises a file's layout by its columns."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from truetune.data.importing.cells import CellOptions, Cells
from truetune.data.importing.chats.messages import messages_in
from truetune.data.importing.context import HISTORY_COLUMNS, SYSTEM_COLUMNS
from truetune.data.importing.fields import Template, key_in
from truetune.data.importing.layouts import ALPACA, AlreadyManifest, Chats, NamedColumns, Pairs, Prompts
from truetune.data.importing.preferences import Preferences
from truetune.data.importing.source_row import Notes
from truetune.data.rows import FIELDS
from truetune.data.strict_json import RowError

NEUTRAL_COLUMNS = ("id", "metadata", "schema_version", "split")  # they say nothing about a file's layout
CHAT_COLUMNS = {"messages": "OpenAI chat", "conversations": "ShareGPT", "conversation": "ShareGPT"}
CHAT_COLUMNS |= {"contents": "Gemini"}
PAIR_COLUMNS = {
    ("instruction", "output"): "Alpaca",
    ("prompt", "completion"): "prompt/completion",
    ("prompt", "target"): "prompt/target",
    ("query", "response"): "query/response",
}
PREFERENCE_COLUMNS = [("chosen", "rejected"), ("chosen_response", "rejected_response")]
PREFERENCE_COLUMNS += [("chosen_messages", "rejected_messages"), ("preferred_output", "non_preferred_output")]
PREFERENCE_COLUMNS += [("messages", "rejected_response"), ("messages", "rejected_messages")]
PREFERENCE_COLUMNS += [("response", "rejected_response")]
PREFERENCE_PROMPTS = ("prompt", "conversations", "instruction", "question", "query", "input", "messages")

Layout = NamedColumns | Pairs | Chats | Preferences | Prompts | AlreadyManifest


def recognise(sample: Sequence[dict[str, Any]], as_chat: bool) -> Layout | None:
    """Detects the layout from the columns of a file's first rows. Returns None if it is no known one."""
    columns = {str(key).strip().casefold(): value for values in sample[::-1] for key, value in values.items()}
    if columns.get("schema_version") in list(FIELDS) and not as_chat:
        return AlreadyManifest()
    as_chat = (
        as_chat
        or any(
            values.get(key_in(values, name) or "") for values in sample for name in (*SYSTEM_COLUMNS, *HISTORY_COLUMNS)
        )
        or any(Cells(values, CellOptions(), Notes()).has_tools() for values in sample)
    )
    if answers := next((each for each in PREFERENCE_COLUMNS if set(each) <= columns.keys()), None):
        prompt = next((name for name in PREFERENCE_PROMPTS if name in columns and name not in answers), None)
        chosen, rejected = map(Template.of, answers)
        return Preferences(Template.of(prompt) if prompt else None, chosen, rejected, as_chat, is_known=True)
    others = columns.keys() - {*NEUTRAL_COLUMNS, "system", "tools"}
    if len(others) == 1 and _holds_prompts(sample, column := min(others), columns[column]):
        return Prompts(Template.of(column), as_chat)
    chats = [name for name in CHAT_COLUMNS if name in columns]
    if chat := next((name for name in chats if name != "contents" or _holds_messages(columns[name])), None):
        return Chats(CHAT_COLUMNS[chat], chat)
    for (prompt, target), name in PAIR_COLUMNS.items():
        if {prompt, target} <= columns.keys():
            title = f"{name} messages" if _holds_messages(columns[target]) else name
            return Pairs(title, prompt, target, as_chat)
    if len(others) == 1:
        [column] = others
        if _holds_messages(columns[column]):
            return Chats("conversations", column)
    # Beside another column, such as a label, "text" is more likely a prompt than a document.
    if columns.keys() - NEUTRAL_COLUMNS == {"text"} and not as_chat:
        return NamedColumns(None, Template.of("text"), name="plain text")
    return None


def prompt_template(layout: object) -> str | None:
    """Returns the text that a layout puts around each prompt, with the columns' names in braces, if it puts any."""
    if isinstance(layout, NamedColumns | Preferences | Prompts) and layout.prompt:
        last = layout.prompt.last
        is_form = last.fields and not last.is_one_field
        return last.pattern.format(*(f"{{{name}}}" for name in last.fields)) if is_form else None
    return ALPACA if isinstance(layout, Pairs) and layout.prompt == "instruction" and not layout.as_chat else None


def _holds_prompts(sample: Sequence[dict[str, Any]], column: str, first: Any) -> bool:
    """Returns whether a file's one column is of prompts: named so, or of messages that no assistant has answered."""
    if not _holds_messages(first):
        return column == "prompt"
    conversations = []
    for values in sample:
        with suppress(RowError):
            conversations.append([each["role"] for each in Cells(values, CellOptions(), Notes()).messages(column)])
    are_open = [each[-1:] == ["user"] for each in conversations]
    has_answers = any("assistant" in each for each in conversations)
    return any(are_open) and (not has_answers or (column == "prompt" and all(are_open)))


def _holds_messages(cell: Any) -> bool:
    with suppress(RowError):
        return messages_in("", cell) is not None
    return True  # though they can't be read
