"""Works out from a job and its training rows how the trained model is to be asked."""

import codecs
import json
from collections import Counter
from itertools import islice
from typing import Any

from truetune.data.conversation import Conversation
from truetune.data.index import SplitIndex
from truetune.data.plan import evenly_spaced
from truetune.data.prompt_form import FIELD
from truetune.data.prompting import Prompting
from truetune.data.rows import CHAT, PAIR, TEXT, Row, parse_row
from truetune.data.tokenize.chat_template import TODAY, ChatTemplate
from truetune.job.schema import Job
from truetune.storage.location import Location

READ_ROWS = 200  # evenly spaced


def prompting_of(job: Job, train: SplitIndex, template: ChatTemplate | None = None) -> Prompting:
    """Returns how the job's model is to be asked. `template` is the chat template that it trains under."""
    is_chat = CHAT in train.kinds
    positions = evenly_spaced(train.examples, READ_ROWS).rows.tolist() if is_chat or job.data.prompt_template else []
    rows = list(train.rows_at(sorted({train.row_of(position) for position in positions})))
    settings = [settings_of(row.conversation) for row in rows if row.conversation]
    found = {name: [each[name] for each in settings] for name in ("system", "tools")}
    shared = {name: _majority(values) for name, values in found.items()}
    varying = [name for name, values in found.items() if not shared[name] and 2 * values.count(None) < len(values)]
    writes_date = template and any("strftime_now" in source for source in template.sources.values())
    return Prompting.model_validate(
        {
            "chat": is_chat,
            "plain_text": train.kinds == [TEXT],
            "pair_tokens": job.data.pair_tokens if PAIR in train.kinds else "whole",
            "prompt_template": job.data.prompt_template,
            "literal_braces": _literal_braces(job.data.prompt_template or "", rows),
            **shared,
            "varying": varying,
            "replaces_template": bool(job.model.chat_template),
            "chat_template_kwargs": job.model.chat_template_kwargs or {},
            "content_as_parts": bool(is_chat and template and template.dialect.has_parts),
            "date": TODAY.date().isoformat() if is_chat and writes_date else None,
            "new_tokens": job.model.new_tokens,
        }
    )


def settings_of(chat: Conversation) -> dict[str, Any]:
    """Returns a conversation's `system` prompt and its `tools`. Either may be None."""
    first = chat.messages[0]
    return {"system": first["content"] or None if first["role"] == "system" else None, "tools": chat.tools}


def sample_conversation(manifest: Location, prompting: Prompting) -> Conversation | None:
    """Returns a manifest's first conversation that has all that varied in training, or else its first of any kind."""
    with manifest.open("rb") as file:
        rows = [parse_row(line.removeprefix(codecs.BOM_UTF8), None) for line in islice(file, READ_ROWS)]
    chats = [row.conversation for row in rows if row.conversation]
    whole = [chat for chat in chats if all(settings_of(chat)[name] for name in prompting.varying)]
    return next(iter(whole or chats), None)


def _literal_braces(template: str, rows: list[Row]) -> list[str]:
    """Returns what a prompt's template has in braces and most prompts have too, which therefore is no field."""
    prompts = [
        " ".join(message["content"] for message in row.conversation.messages) if row.conversation else row.prompt or ""
        for row in rows
    ]
    in_braces = dict.fromkeys(FIELD.findall(template))
    return [each for each in in_braces if 2 * sum(each in prompt for prompt in prompts) > len(prompts)]


def _majority(values: list[Any]) -> Any:
    """Returns the value that more than half of the list equals, or None."""
    commonest = Counter(map(json.dumps, values)).most_common(1)
    return next((json.loads(text) for text, count in commonest if 2 * count > len(values)), None)
