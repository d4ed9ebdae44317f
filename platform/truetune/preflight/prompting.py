"""Works out from a job and its training rows how the trained model is to be asked."""

import json
from collections import Counter
from typing import Any

from truetune.data.index import SplitIndex
from truetune.data.plan import evenly_spaced
from truetune.data.prompting import Prompting
from truetune.data.rows import CHAT, PAIR
from truetune.job.schema import Job

READ_ROWS = 200  # evenly spaced


def prompting_of(job: Job, train: SplitIndex) -> Prompting:
    positions = evenly_spaced(train.examples, READ_ROWS).rows.tolist() if CHAT in train.kinds else []
    rows = train.rows_at(sorted({train.row_of(position) for position in positions}))
    chats = [row.conversation for row in rows if row.conversation]
    found: dict[str, list[Any]] = {
        "system": [chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else None for chat in chats],
        "tools": [chat.tools for chat in chats],
    }
    shared = {name: _majority(values) for name, values in found.items()}
    varying = [name for name, values in found.items() if not shared[name] and 2 * values.count(None) < len(values)]
    return Prompting.model_validate(
        {
            "chat": CHAT in train.kinds,
            "pair_tokens": job.data.pair_tokens if PAIR in train.kinds else "whole",
            "prompt_template": job.data.prompt_template,
            **shared,
            "varying": varying,
            "chat_template_kwargs": job.model.chat_template_kwargs or {},
            "new_tokens": job.model.new_tokens,
        }
    )


def _majority(values: list[Any]) -> Any:
    """Returns the value that more than half of the list equals, or None."""
    commonest = Counter(map(json.dumps, values)).most_common(1)
    return next((json.loads(text) for text, count in commonest if 2 * count > len(values)), None)
