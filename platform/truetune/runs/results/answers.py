"""A run's answers to its `eval` rows, with a file for each validation, and what changed between two of them."""

from typing import Any

from truetune.errors import InputError
from truetune.evaluation.intervals import change, interval
from truetune.evaluation.label_figures import label_changes, label_intervals
from truetune.evaluation.task import UNSTOPPED, ScoredRow, Task
from truetune.job.method import Directions
from truetune.runs.folder import RunFolder, read_json, write_json
from truetune.runs.record import read_record
from truetune.train.selection import better

FORMAT_VERSION = 1
Pairs = list[tuple[ScoredRow, ScoredRow]]  # each row before training, and after


def write_answers(folder: RunFolder, step: int, task: Task, rows: list[ScoredRow]) -> None:
    assert task.scorers
    metrics = {each.name: each.pin for each in task.scorers.each}
    settings = {"metrics": metrics, "answer": task.scorers.pattern, "max_new_tokens": task.max_new_tokens}
    write_json(folder.answers_at(step), {"format_version": FORMAT_VERSION, "eval": settings, "rows": rows})


def before_and_after(folder: RunFolder, step: int) -> Pairs:
    """Returns the rows of step 0 and of `step`; or none, if a resume has changed how they are scored.

    To correct a scorer that failed is no such change.
    """
    paths = [folder.answers_at(each) for each in (0, step)]
    if not all(path.exists() for path in paths):
        return []
    before, after = map(read_json, paths)
    if max(before["format_version"], after["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{paths[1]}: was written by a later release. Upgrade Truetune.")
    ids = [[row["id"] for row in each["rows"]] for each in (before, after)]
    pins = before["eval"]["metrics"]
    if pins != after["eval"]["metrics"]:  # correcting a scorer that failed doesn't count as a change
        for each in read_record(folder).corrected_scorers:
            pins |= {name: each.corrected for name, pin in pins.items() if pin == each.failed}
    is_alike = before["eval"] == after["eval"] and ids[0] == ids[1]
    return list(zip(before["rows"], after["rows"], strict=True)) if is_alike else []


def task_results(pairs: Pairs, directions: Directions) -> dict[str, Any] | None:
    """Returns the summary's `eval`: for each metric, its intervals before and after, and that of the change."""
    if not pairs:
        return None
    metrics, prompts = {}, [after.get("group", after["prompt"]) for _, after in pairs]
    for name in (name for name in pairs[0][0]["scores"] if name != UNSTOPPED):
        before, after = ([pair[side]["scores"][name] for pair in pairs] for side in (0, 1))
        if difference := change(before, after, prompts):
            figures = {"before": interval(before, prompts), "after": interval(after, prompts), "change": difference}
            metrics[name] = figures | {"better": better(name, directions)}
    first, last = ([pair[side] for pair in pairs] for side in (0, 1))
    starts, ends = label_intervals(first), label_intervals(last)
    for name, moved in label_changes(first, last).items():
        metrics[name] = {
            "before": starts[name],
            "after": ends[name],
            "change": moved,
            "better": better(name, directions),
        }
    return {"rows": len(pairs), "metrics": metrics}
