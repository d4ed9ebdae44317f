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
from truetune.data.tokenize.chat_template import TODAY
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.job.schema import Job
from truetune.storage.location import Location

READ_ROWS = 200  # how many rows of a manifest are looked at


def prompting_of(job: Job, train: SplitIndex, tokenizer: RowTokenizer) -> Prompting:
    """Returns how the job's model is to be asked. `tokenizer` has the chat template that it trains under.

    A system prompt or a list of tools that most of the sampled conversations share becomes the model's default. If
    most have one but they share none, it is listed as `varying`.
    """
    is_chat, template = CHAT in train.kinds, tokenizer.template
    stop = template.answer_stop.token if is_chat and template else tokenizer.backend.id_to_token(tokenizer.eos_id)
    positions = evenly_spaced(train.examples, READ_ROWS).rows.tolist() if is_chat or job.data.prompt_template else []
    rows = list(train.rows_at(sorted({train.row_of(position) for position in positions})))
    settings = [settings_of(row.conversation) for row in rows if row.conversation]
    values_of = {name: [each[name] for each in settings] for name in ("system", "tools")}
    shared = {name: _majority(values) for name, values in values_of.items()}
    shared |= {"tools": list(tokenizer.episode_tools)} if tokenizer.episode_tools else {}
    varying = [name for name, values in values_of.items() if not shared[name] and 2 * values.count(None) < len(values)]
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
            "stop_token": stop if job.reward_model else None,
            "images": bool(train.images),
        }
    )


def settings_of(chat: Conversation) -> dict[str, Any]:
    """Returns a conversation's `system` prompt and its `tools`. Either may be None."""
    first = chat.messages[0]
    system = first["content"] if first["role"] == "system" else None
    return {"system": system or None, "tools": chat.tools}


def sample_conversation(manifest: Location, prompting: Prompting) -> Conversation | None:
    """Returns a conversation from a manifest's first rows to take a system prompt and tools from, or None.

    It is the first that has every setting in `prompting.varying`, or else simply the first.
    """
    with manifest.open("rb") as file:
        rows = [parse_row(line.removeprefix(codecs.BOM_UTF8), None) for line in islice(file, READ_ROWS)]
    chats = [row.conversation for row in rows if row.conversation]
    complete = [chat for chat in chats if all(settings_of(chat)[name] for name in prompting.varying)]
    return next(iter(complete or chats), None)


def _literal_braces(template: str, rows: list[Row]) -> list[str]:
    """Returns the parts of a prompt template that look like a `{field}` but are literal text.

    A part is literal if most of the rows' prompts still hold it, braces and all.
    """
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
