"""Chooses the head of a job that trains a classifier or a reward model, and refuses what can't go with one."""

from truetune.data.manifest import Manifests
from truetune.data.rows import label_in, parse_row
from truetune.data.strict_json import RowError
from truetune.errors import InputError, ManifestError, quote
from truetune.job.model_files import ModelFiles
from truetune.job.model_head import saved_head
from truetune.job.schema import MOST_LABELS, Job


def train_labels(manifests: Manifests) -> list[str]:
    """Returns the distinct targets of the training rows, stripped and sorted."""
    labels = set[str]()
    for chunk in manifests.chunks:
        for number, line in enumerate(chunk.lines(), chunk.first_line):
            try:
                if not (row := parse_row(line, "train")).is_forgotten:
                    labels.add(label_in(row))
            except RowError as error:
                raise error.at(f"{chunk.path} line {number}") from None
        if len(labels) > MOST_LABELS:
            raise ManifestError(
                f"{manifests}: has over {MOST_LABELS:,} distinct targets, the limit of labels. "
                "Leave out classify, and the model learns to write them."
            )
    if len(labels) < 2:
        raise ManifestError(f"{manifests}: every target is {quote(min(labels, default=''))}. Add another label's rows.")
    by_letters = {label.casefold(): label for label in sorted(labels)}
    if twin := min(labels - set(by_letters.values()), default=None):
        raise ManifestError(
            f"{manifests}: the labels {quote(twin)} and {quote(by_letters[twin.casefold()])} differ only in case. "
            "Spell them alike; or, if both are meant, list every label in classify.labels."
        )
    return sorted(labels)


def check_head(job: Job, base: ModelFiles, of_adapter: Job | None) -> None:
    """Raises if the job's head doesn't go with its other settings. `of_adapter` is the job that made model.adapter."""
    head, key = job.method.head, job.objective_key
    if of_adapter and of_adapter.method.head != head:
        raise InputError(
            "model.adapter: it was trained with another head than this job's. Give this job the same classify.labels "
            "or reward_model section; or merge it with `truetune merge`, and name the result as model.name."
        )
    if not head:
        if saved_head(base.folder):
            raise InputError(
                f"model.name: {base.name} gives labels or scores, and writes no text. "
                "Add classify or reward_model to the job, or name another model."
            )
        return
    for setting, is_set, reason in [
        ("model.new_tokens", job.model.new_tokens, "their rows aren't trained beside such a head"),
        ("model.from_scratch", job.model.from_scratch, "its head needs a model that has been trained"),
        ("export", job.export, "a GGUF file is written only of a model that writes text"),
        ("eval", job.eval and not head.labels, "it writes no answers, and each validation has its reward_accuracy"),
    ]:
        if is_set:
            raise InputError(f"{setting}: it can't go with {key}, since {reason}. Leave it out.")
