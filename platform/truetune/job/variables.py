"""Refuses a shell's variables in a job, which would be taken as they stand: `${HOME}/runs` as a folder of that name."""

import re

from truetune.errors import InputError, quote
from truetune.job.schema import Job, flatten
from truetune.storage.location import locate

# `$NAME` counts only as a whole part of a path, since a price or a password may hold a dollar sign.
_VARIABLE = re.compile(r"\$\{[^}]*\}|\$\([^)]*\)|(?<![^/])\$[A-Za-z_]\w*(?![^/.])")
_FREE_TEXT = (
    "data.prompt_template",
    "model.chat_template_kwargs",
    "model.config",
    "model.new_tokens",
    "scoring.judge.rubric",
    "lora.",
    "eval.answer",
    "grpo.answer",
)


def refuse_variables(job: Job, source: str) -> None:
    for key, value in flatten(job.model_dump(exclude_unset=True)).items():
        for text in value if isinstance(value, list) else [value]:
            found = isinstance(text, str) and not key.startswith(_FREE_TEXT) and _VARIABLE.search(text)
            if found and not _exists(text):
                raise InputError(
                    f"{source}: {key} holds {quote(found[0])}, but a job file has no variables. "
                    f'Write it out, or let the shell do so in an override, as in {key}="...".'
                )


def _exists(name: str) -> bool:
    return "://" not in name and locate(name).exists()
