"""Lets a model learn to stop, also where its template's stop token is new to it or its teacher has another."""

from collections.abc import Sequence

from truetune.data.rows import CHAT
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Job
from truetune.preflight.model_info import ModelInfo


def unseen_stops(job: Job, base: ModelFiles, info: ModelInfo, kinds: Sequence[str]) -> dict[str, int]:
    """Returns the ids of the template's stop tokens that the base doesn't know as such, if their rows are frozen."""
    if not job.lora or base.peft_targets or info.adapted_ends[1]:
        return {}
    known = info.stops + info.new_tokens
    return {token: each for token, each in _template_stops(info, kinds).items() if each not in known}


def teacher_ends(info: ModelInfo, kinds: Sequence[str]) -> tuple[int, ...]:
    """Returns the token that ends the student's answers, and then those that only the teacher ends with, if any."""
    if not info.teacher:
        return ()
    ours = list(_template_stops(info, kinds).values())
    if not ours or set(kinds) != {CHAT}:
        ours.append(info.tokenizer.eos_id)
    named = dict.fromkeys([info.teacher.tokenizer.eos_id, *info.teacher.stops])
    theirs = [each for each in named if each is not None and each not in ours and each < info.teacher.sizes.vocabulary]
    return (ours[0], *theirs) if theirs and info.teacher.tokenizer.eos_id not in ours else ()


def _template_stops(info: ModelInfo, kinds: Sequence[str]) -> dict[str, int]:
    template = info.tokenizer.template if CHAT in kinds else None
    ids = {token: info.tokenizer.backend.token_to_id(token) for token in (template.stop_tokens if template else ())}
    return {token: each for token, each in ids.items() if each is not None}
