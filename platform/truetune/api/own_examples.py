"""Turns examples that a program brings, such as answers that it has sampled and scored, into a Session's step."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from truetune.data.examples import Example, Pack, Step
from truetune.data.packing import balance
from truetune.data.prompting import Prompting
from truetune.data.rows import CHAT, PAIR, PREFERENCE, PROMPT, TEXT, Row, parse_row
from truetune.data.strict_json import RowError
from truetune.data.tokenize.asking import in_form, opening
from truetune.data.tokenize.tables import encode_rows, example_of
from truetune.distributed.group import Group
from truetune.errors import InputError, first_line
from truetune.preflight.planning import PlannedRun

OwnExample = Mapping[str, Any] | Row | Example
SCHEMA_BY_FIELD = {"chosen": PREFERENCE, "messages": CHAT, "text": TEXT, "target": PAIR}


def own_step(given: Iterable[OwnExample], number: int, planned: PlannedRun, prompting: Prompting, group: Group) -> Step:
    """Returns this worker's share of a step of these examples. Every worker must pass the same ones."""
    if planned.job.method.needs_start_logprobs or planned.job.cached_teacher:
        raise InputError(
            f"examples: the job's {planned.job.objective_key} section computes figures for each row before step 1, so "
            "it takes only its manifests' rows. Put these in a manifest."
        )
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"examples is a {type(given).__name__}. Pass a step from steps(), or a list of rows.")
    examples = []
    for position, each in enumerate(given):
        try:
            if isinstance(each, Mapping) and "schema_version" not in each:
                each = _as_sampled(each, prompting)
            examples += _examples_of(each, f"step-{number}-{position}", planned)
        except RowError as error:
            raise InputError(f"examples[{position}]: {error}") from None
    if not examples:
        raise InputError("examples: there are none. Pass at least one.")
    sequences = [each for example in examples for each in example.sequences]
    content = [(each.tokens.tolist(), each.supervised.tolist(), each.loss_inputs) for each in sequences]
    digest = hashlib.sha256(repr(content).encode()).digest()
    if len(set(group.gather([digest]))) > 1:
        raise InputError("examples: the workers have different ones. Pass all of them on every worker.")

    plan = planned.data.training
    lengths = [sum(len(each.tokens) for each in example.sequences) for example in examples]
    bins = balance(lengths, min(plan.packs_per_step, len(examples)))
    packs = [Pack(index, [examples[at] for at in members]) for index, members in enumerate(bins)]
    return Step(
        number=number,
        epoch=plan.epoch_of(number),
        ends_epoch=plan.ends_epoch(number),
        examples=len(examples),
        tokens=sum(lengths),
        supervised=sum(len(each.targets) for each in sequences),
        packs=packs[group.rank :: group.size],
        in_alternatives=sum(len(each.targets) for example in examples for each in example.alternatives),
    )


def _as_sampled(fields: Mapping[str, Any], prompting: Prompting) -> Mapping[str, Any]:
    """Returns the row with a prompt that is a string in the form that `Session.sample` gives the same string."""
    if "completion" in fields:
        raise RowError('it has "completion", which is TRL\'s name. Call it "target".')
    if not (isinstance(fields.get("prompt"), str) and fields["prompt"]):
        return fields
    prompt = in_form(fields["prompt"], prompting)
    if not prompting.chat:
        return {**fields, "prompt": prompt}
    row = {**fields, "prompt": opening(prompt, prompting.system)}
    for name in row.keys() & {"target", "chosen", "rejected"}:
        row[name] = [{"role": "assistant", "content": row[name]}]
    if "target" in row:
        row["messages"] = row.pop("prompt") + row.pop("target")
    return {"tools": prompting.tools, **row} if prompting.tools else row


def _examples_of(given: OwnExample, name: str, planned: PlannedRun) -> list[Example]:
    """Returns the checked examples of one row. `name` is its id if it has none."""
    job, info = planned.job, planned.info
    if isinstance(given, Example):
        if job.method.rows == "prompts":
            raise RowError("the job's model writes its own answers, so it takes rows, and no tokenised examples.")
        examples = [given if given.id else replace(given, id=name)]  # with no id, it would be taken for a filler
    elif isinstance(given, Row | Mapping):
        row = given if isinstance(given, Row) else _parsed(given, name)
        [token_rows] = encode_rows([row], info.tokenizer)
        if "rejection" in token_rows[0]:
            raise _too_long(token_rows[0]["length"], f"over data.max_seq_len ({job.data.max_seq_len})")
        examples = [example_of(each) for each in token_rows]
    else:
        raise RowError(f'it is a {type(given).__name__}. Make it a row, such as {{"prompt": ..., "target": ...}}.')
    for example in examples:
        if bool(example.alternatives) != (job.method.rows == "pairs"):
            raise RowError("preference pairs go with a section that reads pairs, and only they do. Change the row.")
        for sequence in example.sequences:
            _check_sequence(sequence, planned)
    return examples


def _parsed(fields: Mapping[str, Any], name: str) -> Row:
    """Validates a dict as a manifest's line. It needs no `id` and no `schema_version`."""
    version = next((version for field, version in SCHEMA_BY_FIELD.items() if field in fields), PROMPT)
    try:
        line = json.dumps({"schema_version": version, "id": name, **fields}, default=lambda value: value.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise RowError(f"it holds a value that JSON can't ({first_line(error)}). Use plain values.") from None
    return parse_row(line.encode(), "train")


def _check_sequence(sequence: Example, planned: PlannedRun) -> None:
    """Raises unless the model, on the forward pass that was chosen for the job's own rows, can take the tokens."""
    info, tokens, rollouts = planned.info, sequence.tokens, planned.job.method.rollouts
    if not rollouts and not len(sequence.targets):
        raise RowError("it has no supervised token. Leave it out.")
    if np.min(tokens) < 0 or np.max(tokens) >= info.sizes.vocabulary:
        raise RowError("it has a token that the model lacks. Tokenise it with the job's tokenizer.")
    length = len(tokens) + (rollouts.max_new_tokens if rollouts else 0)
    if length <= planned.data.longest:
        return
    if info.context and len(tokens) - 1 > info.context:
        raise _too_long(len(tokens), f"and the model was made for {info.context:,}")
    for model in filter(None, (info, info.teacher)):
        if model.obstacle(length) != model.obstacle(planned.data.longest):
            raise _too_long(length, "which needs another forward pass than the job's own rows do")


def _too_long(length: int, limit: str) -> RowError:
    return RowError(f"it is {length:,} tokens, {limit}. Shorten it.")
