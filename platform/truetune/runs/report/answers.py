"""Sorts one model's scored answers for a report: by label, by metadata and by length, and the wrong ones in full."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truetune.data.conversation import transcript
from truetune.evaluation.intervals import Interval, interval
from truetune.evaluation.task import UNSTOPPED, ScoredRow
from truetune.job.method import Directions
from truetune.runs.report.rows import ShownRow
from truetune.runs.report.similar import nearest_texts
from truetune.train.selection import better

MOST_LABELS, LONGEST_LABEL, ROWS_PER_LABEL = 200, 100, 3
MOST_FIELDS, MOST_VALUES = 12, 50  # of the metadata; a field with more values is no way to group rows
NEAREST = 3
MOST_PICTURED = 500  # wrong answers whose images are shown


@dataclass(frozen=True)
class Slice:
    """Some of the rows, and their mean score."""

    name: str
    rows: int
    score: Interval


@dataclass(frozen=True)
class LabelFigures:
    label: str
    rows: int
    precision: float | None  # None if the model never gave it
    recall: float | None
    answered_as: list[int]  # its rows by the answer: each label in turn, and last anything else


@dataclass(frozen=True)
class WrongAnswer:
    row: ScoredRow
    score: float
    place: str
    nearest: list[ShownRow]  # of the training rows
    images: Sequence[str] = ()  # as data URLs

    @property
    def turns(self) -> list[dict[str, str]]:
        """An episode's messages, each with its role and all that it says as text."""
        said = [(each["role"], transcript([each])) for each in self.row.get("turns", ())]
        return [{"role": role, "text": text.replace(f"\n{role}: ", "\n").partition(": ")[2]} for role, text in said]


@dataclass(frozen=True)
class AnswerReview:
    """A report's part on one model."""

    model: str
    metric: str
    overall: Slice
    labels: list[LabelFigures]  # empty unless the targets are labels
    invented: list[tuple[str, int]]  # answers that are no label, the commonest first
    slices: dict[str, list[Slice]]  # by what the rows are grouped by
    wrong: list[WrongAnswer]


def labels_among(targets: Sequence[str]) -> list[str]:
    """Returns the distinct targets if they are few, short and repeated; and else nothing."""
    labels = sorted({target.strip() for target in targets})
    is_few = 1 < len(labels) <= min(MOST_LABELS, len(targets) / ROWS_PER_LABEL)
    return labels if is_few and max(map(len, labels)) <= LONGEST_LABEL else []


def review_answers(
    model: str,
    scored: Sequence[ScoredRow],
    rows: Mapping[str, ShownRow],
    train: Sequence[ShownRow],
    directions: Directions,
) -> AnswerReview | None:
    """Reviews the answers by their first metric, or returns None with none. `rows` has the answered ones by id."""
    metric = next(
        (name for each in scored for name, score in each["scores"].items() if name != UNSTOPPED and score is not None),
        None,
    )
    if not metric:
        return None
    scored = [each for each in scored if each["scores"][metric] is not None]

    def slice_of(name: str, some: Sequence[ScoredRow]) -> Slice:
        score = interval(
            [each["scores"][metric] for each in some], [each.get("group", each["prompt"]) for each in some]
        )
        assert score
        return Slice(name, len(some), score)

    slices = {
        by: [slice_of(name, some) for name, some in groups.items()]
        for by, groups in _groupings(scored, rows)
        if len(groups) > 1
    }
    references = [each["reference"] for each in scored if each["reference"] is not None]
    labels = labels_among([*(each.target for each in train), *references]) if len(references) == len(scored) else []
    invented = Counter(each["answer"].strip() for each in scored if labels and each["answer"].strip() not in labels)
    wrong = _wrong(scored, metric, better(metric, directions) == "lower")
    nearest = nearest_texts([each["prompt"] for each in wrong], [each.prompt for each in train], NEAREST)
    return AnswerReview(
        model=model,
        metric=metric,
        overall=slice_of("all", scored),
        labels=_label_figures(scored, labels),
        invented=invented.most_common(),
        slices=slices,
        wrong=[
            WrongAnswer(
                each,
                each["scores"][metric],
                rows[each["id"]].place if each["id"] in rows else "",
                [train[at] for at, _ in like],
                rows[each["id"]].thumbnails if each["id"] in rows and place < MOST_PICTURED else (),
            )
            for place, (each, like) in enumerate(zip(wrong, nearest, strict=True))
        ],
    )


def _wrong(scored: Sequence[ScoredRow], metric: str, is_error: bool) -> list[ScoredRow]:
    """Returns the rows that fall short of the full score, the worst first. With no known full score, it is the best."""
    costs = [each["scores"][metric] * (1 if is_error else -1) for each in scored]
    least = min(*costs, 0 if is_error else -1)
    return [each for cost, each in sorted(zip(costs, scored, strict=True), key=lambda pair: -pair[0]) if cost > least]


def _label_figures(scored: Sequence[ScoredRow], labels: Collection[str]) -> list[LabelFigures]:
    if not labels:
        return []
    numbers = {label: number for number, label in enumerate(labels)}
    counts = np.zeros((len(labels), len(labels) + 1), int)
    for each in scored:
        counts[numbers[each["reference"].strip()], numbers.get(each["answer"].strip(), -1)] += 1

    def share(right: int, of: int) -> float | None:
        return right / of if of else None

    return [
        LabelFigures(
            label,
            int(counts[at].sum()),
            share(counts[at, at], counts[:, at].sum()),
            share(counts[at, at], counts[at].sum()),
            counts[at].tolist(),
        )
        for label, at in numbers.items()
    ]


def _groupings(
    scored: Sequence[ScoredRow], rows: Mapping[str, ShownRow]
) -> Iterator[tuple[str, dict[str, list[ScoredRow]]]]:
    """Yields each way to group the rows, with the groups by name: by each field of the metadata, and by length."""

    def grouped(names: Sequence[str]) -> dict[str, list[ScoredRow]]:
        groups: dict[str, list[ScoredRow]] = {}
        for name, each in zip(names, scored, strict=True):
            groups.setdefault(name, []).append(each)
        return groups

    metadata = [rows[each["id"]].row.metadata if each["id"] in rows else {} for each in scored]
    fields = Counter(name for each in metadata for name in each).most_common(MOST_FIELDS)
    for name, _ in fields:
        groups = grouped([_as_text(each.get(name)) for each in metadata])
        if len(groups) <= min(MOST_VALUES, len(scored) - 1):
            yield f"metadata.{name}", dict(sorted(groups.items()))
    for name in ("prompt", "reference"):
        lengths = np.array([len(each[name] or "") for each in scored])
        quarters = np.searchsorted(np.quantile(lengths, [0.25, 0.5, 0.75]), lengths)
        names = {
            at: f"{lengths[quarters == at].min():,} to {lengths[quarters == at].max():,}" for at in np.unique(quarters)
        }
        groups = grouped([names[at] for at in quarters])
        yield f"the {name}'s length in characters", {each: groups[each] for each in names.values()}


def _as_text(value: Any) -> str:
    return "(none)" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
