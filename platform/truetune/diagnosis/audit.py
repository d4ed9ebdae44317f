"""Ranks a run's rows by how likely their targets are to be wrong.

A long or rare target has a high loss though it is right. So a row's loss is divided by its target's loss after another
row's prompt. Near 0, the prompt explains the target; near 1 or above, the target fits no better than anywhere else.
A model learns wrong targets by heart in the end, so the row's loss is a mean over the trained model and its visits.
That mean is geometric, or the high loss that any row has at an early visit would decide it.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean, geometric_mean, median
from typing import Any

from truetune.data.rows import Row
from truetune.data.tokenize.tables import prompt_hash
from truetune.runs.checkpoints.visits import read_visits
from truetune.runs.folder import RunFolder
from truetune.runs.report.findings import keep_finding, kept_finding
from truetune.runs.report.rows import ShownRow, row_of_example
from truetune.runs.report.similar import WORD, nearest_texts
from truetune.runs.results.row_losses import read_row_losses

Measure = Callable[[Sequence[Row]], Iterable[tuple[float, int]]]  # gives each row's summed loss, and its tokens
MISMATCHES_PER_TARGET = 8  # other prompts after which a repeated target, such as a label, is measured
PARTNERS_TRIED, PARTNERS_COMPARED = 200, 16  # rows of a like length, and those of them with another target
FIRST_VISITS_SKIPPED = 0.25  # the share of a run in which the model knows too little to judge a row
TINY = 1e-6  # in place of a loss of 0
NEAR_DUPLICATE = 0.9  # the least similarity


def usable_rows(folder: RunFolder, rows: Iterable[ShownRow]) -> list[ShownRow]:
    """Returns the rows that the run didn't leave out as too long."""
    lines = folder.rejections.read_bytes().splitlines() if folder.rejections.exists() else []
    rejected = {json.loads(line)["id"] for line in lines}
    return [each for each in rows if each.id not in rejected]


def suspicion(folder: RunFolder, rows: Sequence[ShownRow], kept_step: int, measure: Measure) -> list[float]:
    """Returns each row's score. What the model has measured is kept in the run, so it is asked only once."""
    measured = kept_finding(folder, "losses")
    if not measured:
        mismatched = _mismatched(rows)
        losses = list(measure([*(each.row for each in rows), *(row for _, row in mismatched)]))
        elsewhere: dict[str, list[float]] = {}
        for (target, _), (loss, count) in zip(mismatched, losses[len(rows) :], strict=True):
            elsewhere.setdefault(target, []).append(loss / count)
        measured = {
            each.id: [loss / count, fmean(elsewhere[each.target]) if each.target in elsewhere else None]
            for each, (loss, count) in zip(rows, losses, strict=False)
        }
        keep_finding(folder, "losses", measured)
    visits = recorded_losses(folder, rows, kept_step)
    usual = 2 * median(own for own, _ in measured.values())  # stands in where a row has no prompt to exchange
    own = [geometric_mean(max(loss, TINY) for loss in (measured[x.id][0], *visits.get(x.id, ()))) for x in rows]
    return [loss / max(measured[each.id][1] or usual, TINY) for loss, each in zip(own, rows, strict=True)]


def recorded_losses(folder: RunFolder, rows: Sequence[ShownRow], kept_step: int) -> dict[str, list[float]]:
    """Returns each row's loss for each token, or for its pair, at each of its visits or validations that counts."""
    ids, first = {each.id for each in rows}, int(FIRST_VISITS_SKIPPED * kept_step) + 1
    validated = {each.id for each in rows if each.split == "val"}
    found: dict[str, list[float]] = {}
    for batch in read_visits(folder, first, kept_step).to_batches(4096):
        for each in batch.to_pylist():
            found.setdefault(row_of_example(each["id"], ids), []).append(each["loss"] / max(each["count"], 1))
    steps = sorted(
        int(path.name.removeprefix("step-").removesuffix(".json")) for path in folder.losses.glob("step-*.json")
    )
    for step in (step for step in steps if first <= step <= kept_step):
        for example, (loss, count) in read_row_losses(folder, step).items():
            if (row := row_of_example(example, ids)) in validated:
                found.setdefault(row, []).append(loss / max(count, 1))
    return found


def _mismatched(rows: Sequence[ShownRow]) -> list[tuple[str, Row]]:
    """Returns rows with another's prompt, each with its target. The other has a like length and another target."""
    by_length = sorted((each for each in rows if each.prompt), key=lambda each: (len(each.prompt), each.id))
    sizes, seen, mismatched = Counter(each.target for each in by_length), Counter[str](), []
    for at, each in enumerate(by_length):
        seen[each.target] += 1
        if (seen[each.target] - 1) % -(-sizes[each.target] // MISMATCHES_PER_TARGET):  # a few, evenly spaced
            continue
        near = [*reversed(by_length[max(0, at - PARTNERS_TRIED) : at]), *by_length[at + 1 : at + PARTNERS_TRIED]]
        others = (x for x in near if x.target != each.target and x.prompt != each.prompt)
        if partners := list(islice(others, PARTNERS_COMPARED)):
            mismatched.append((each.target, _with_prompt(each.row, _least_alike(each.prompt, partners))))
    return mismatched


def _least_alike(prompt: str, others: Sequence[ShownRow]) -> str:
    """Returns the other prompt that has the fewest of this one's words. A near twin would explain the target too."""
    words = set(re.findall(WORD, prompt.casefold()))
    return min((each.prompt for each in others), key=lambda x: len(words.intersection(re.findall(WORD, x.casefold()))))


def _with_prompt(row: Row, prompt: str) -> Row:
    """Returns the row with another prompt, cut to its own's length. It replaces each of a user's messages."""
    if not row.conversation:
        return replace(row, prompt=prompt[-len(row.prompt or "") :])
    messages = [
        message | {"content": prompt[-len(message["content"]) :]} if message["role"] == "user" else message
        for message in row.conversation.messages
    ]
    return replace(row, conversation=replace(row.conversation, messages=messages))


def conflicts(rows: Sequence[ShownRow]) -> list[dict[str, Any]]:
    """Returns each prompt that has several targets, with its rows. Letter case and outer space don't count."""
    by_prompt: dict[tuple[bytes, str], list[ShownRow]] = {}
    for each in rows:
        if each.prompt:  # a conversation's hash covers only its opening
            by_prompt.setdefault((prompt_hash(each.row), each.prompt.strip().casefold()), []).append(each)
    return [
        {"prompt": some[0].prompt, "rows": [each.described() for each in some]}
        for some in by_prompt.values()
        if len({each.target.strip() for each in some}) > 1
    ]


def near_duplicates(rows: Sequence[ShownRow]) -> list[dict[str, Any]]:
    """Returns each validation row whose prompt is nearly a training row's, with that row; the most alike first."""
    train, val = ([each for each in rows if each.split == split] for split in ("train", "val"))
    own_parts = _without_the_common_parts([each.prompt or each.target for each in (*val, *train)])
    nearest = nearest_texts(own_parts[: len(val)], own_parts[len(val) :], 1)
    found = [
        {"similarity": similarity, "val": each.described(), "train": train[at].described()}
        for each, like in zip(val, nearest, strict=True)
        for at, similarity in like
        if similarity >= NEAR_DUPLICATE
    ]
    return sorted(found, key=lambda each: -each["similarity"])


def _without_the_common_parts(texts: list[str]) -> list[str]:
    """Returns the texts without the opening and the ending that all share, such as a template's."""
    start = len(os.path.commonprefix(texts))  # noqa: RUF071 - these are no paths
    end = len(os.path.commonprefix([text[start:][::-1] for text in texts]))  # noqa: RUF071
    return [text[start : len(text) - end] for text in texts]
