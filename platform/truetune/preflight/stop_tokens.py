"""Finds the stop tokens that need care: a chat template's that are new to the base model, and a teacher's own."""

from collections.abc import Sequence

from truetune.data.rows import CHAT
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Job
from truetune.preflight.model_info import ModelInfo


def unseen_stops(job: Job, base: ModelFiles, info: ModelInfo, kinds: Sequence[str]) -> dict[str, int]:
    """Returns the chat template's stop tokens that a LoRA run couldn't learn to write, each with its id.

    Those are tokens that the base model doesn't stop on, so their rows in its frozen head may be untrained. `kinds` are
    the kinds of row in the training data.
    """
    _, adapts_head = info.adapted_ends
    if not job.lora or base.peft_targets or adapts_head:
        return {}
    known = info.stops + info.new_tokens
    return {token: each for token, each in _template_stops(info, kinds).items() if each not in known}


def teacher_ends(info: ModelInfo, kinds: Sequence[str]) -> tuple[int, ...]:
    """Returns the student's stop token, followed by the stop tokens that only the teacher uses.

    Distillation moves the teacher's probability of the later tokens onto the first. The result is empty if there is no
    teacher, or if the student already stops on the teacher's EOS.
    """
    if not info.teacher:
        return ()
    students = list(_template_stops(info, kinds).values())
    if not students or set(kinds) != {CHAT}:
        students.append(info.tokenizer.eos_id)
    teacher_eos = info.teacher.tokenizer.eos_id
    only_teachers = [
        token
        for token in dict.fromkeys([teacher_eos, *info.teacher.stops])
        if token is not None and token not in students and token < info.teacher.sizes.vocabulary
    ]
    if teacher_eos in students or not only_teachers:
        return ()
    return (students[0], *only_teachers)


def _template_stops(info: ModelInfo, kinds: Sequence[str]) -> dict[str, int]:
    """Returns the chat template's stop tokens with their ids, or nothing if the data has no conversations."""
    template = info.tokenizer.template
    if not template or CHAT not in kinds:
        return {}
    ids = {token: info.tokenizer.backend.token_to_id(token) for token in template.stop_tokens}
    return {token: each for token, each in ids.items() if each is not None}
