"""Turns --labels and --json-schema into the constraint that a command's answers are held to."""

import json
from dataclasses import dataclass, replace

from truetune.data.rows import label_in
from truetune.data.strict_json import RowError
from truetune.errors import InputError, refusing, require_extra
from truetune.evaluation.task import Task
from truetune.job.schema import MOST_LABELS
from truetune.model.sampling.constraints import Constraint, grammar_of_labels, grammar_of_schema
from truetune.preflight.candidates import open_unpinned, rows_of
from truetune.storage.location import locate

MAX_SCHEMA_BYTES = 2**20


@dataclass(frozen=True)
class AnswerForm:
    """What the flags ask of an answer."""

    flag: str = ""
    grammar: str = ""  # empty if they ask nothing
    room: int = 0  # tokens that are enough for any such answer, where that is known

    @staticmethod
    def of(labels: str | None, schema: str | None) -> "AnswerForm":
        if labels is not None and schema is not None:
            raise InputError("--labels and --json-schema each say what an answer is. Pass only one of them.")
        if labels is not None:
            names = _labels(labels)
            return AnswerForm("--labels", grammar_of_labels(names), max(len(name.encode()) for name in names) + 2)
        return AnswerForm() if schema is None else AnswerForm("--json-schema", grammar_of_schema(_schema(schema)))

    def held(self, task: Task) -> Task:
        """Returns the task with its answers held to this form."""
        if not self.grammar:
            return task
        if task.tokenizer.head:
            raise InputError(f"{self.flag}: the model has a head that gives its answer, and writes none. Leave it out.")
        require_extra("constrain", "llguidance", self.flag)
        constraint = Constraint(self.grammar, task.tokenizer.tokenizer_json, task.vocabulary, task.stops)
        constraint.check(self.flag)
        return replace(task, constraint=constraint, max_new_tokens=max(task.max_new_tokens, self.room))


def _labels(given: str) -> list[str]:
    """Returns the labels of a list with commas, or the distinct targets of a manifest."""
    names = {name.strip() for name in given.split(",")} - {""}
    if given.endswith(".jsonl"):
        names = set()
        for place, row in rows_of(open_unpinned(given, "--labels").chunks):
            try:
                names.add(label_in(row))
            except RowError as error:
                raise error.at(f"--labels: {place}") from None
    if not 2 <= len(names) <= MOST_LABELS:
        raise InputError(f"--labels: it must give from 2 to {MOST_LABELS:,}, as in yes,no; or name a .jsonl manifest.")
    return sorted(names)


def _schema(name: str) -> dict[str, object]:
    fix = "Name a file of under 1 MiB with a JSON schema."
    with (
        refusing(f"--json-schema: {name} can't be read", fix, OSError, ValueError, RecursionError),
        locate(name).open("rb") as file,
    ):
        schema = json.loads(file.read(MAX_SCHEMA_BYTES))
    if not isinstance(schema, dict):
        raise InputError(f"--json-schema: {name} holds no object. {fix}")
    return schema
