"""Gathers a finished run's report from its files and its manifests. It loads no model."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from truetune.errors import InputError, counted
from truetune.evaluation.intervals import with_interval
from truetune.runs.checkpoints.visits import read_visits
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.record import RunRecord, read_record
from truetune.runs.report.answers import review_answers
from truetune.runs.report.findings import kept_finding
from truetune.runs.report.page import Chart, Page, Spike
from truetune.runs.report.rows import ShownRow, row_of_example, shown_rows
from truetune.runs.results.summary import read_summary
from truetune.runs.results.suspects import outliers
from truetune.runs.results.verdict import figure_prefix, method_of, task_changes, verdict
from truetune.signals.event import Event
from truetune.signals.log_files import LogReader

MOST_TRAIN_ROWS = 50_000  # that are held, to find the nearest among
MOST_SUSPECTS, MOST_SPIKES, ROWS_OF_A_SPIKE = 20, 10, 8


def run_report(folder: RunFolder, with_rows: bool = True) -> Page:
    """Returns the page. Without `with_rows` it has only figures: no text of a row, an answer or a warning."""
    record, summary = read_record(folder), read_summary(folder)
    events = [each for each in LogReader().new_events(folder.first_workers_logs()) if "raw_message" not in each.data]
    page = Page(
        record.job.name,
        f"{verdict(summary, record.job.method)}.",
        list(_figures(record, summary)),
        curves=_curves(record, summary, events),
    )
    command = f"`truetune report {shlex.quote(str(folder.path))}`" if with_rows else "`truetune report`"
    if not with_rows:
        return replace(page, notes=[f"Rows and answers are held back, as mlflow.rows says. {command} shows them."])

    kept = summary["kept_step"]
    answers = (
        read_json(folder.answers_at(kept))["rows"]
        if folder.answers_at(kept).exists()
        else kept_finding(folder, "answers") or []
    )
    audit = kept_finding(folder, "audit")
    suspects = (
        {} if audit or record.job.method.rollouts else dict(islice(outliers(folder, kept).items(), MOST_SUSPECTS))
    )
    messages = {each.data["step"]: each.data["message"] for each in events if each.data.get("anomaly") == "loss_spike"}
    spiked = {step: read_visits(folder, step, step).to_pylist() for step in islice(messages, MOST_SPIKES)}
    examples = {
        *(each["id"] for each in answers),
        *suspects,
        *(each["id"] for some in spiked.values() for each in some),
    }
    notes = list(record.warnings)
    try:
        rows, train, has_all = _read_rows(folder, examples) if examples else ({}, [], True)
    except InputError as error:
        rows, train, has_all = {}, [], True
        notes.append(str(error))
    if not has_all:
        notes.append(f"The nearest training rows are taken from the first {MOST_TRAIN_ROWS:,}.")
    if not answers:
        notes.append(f"The run scored no answers. {command} has the model answer its validation rows.")
    if suspects and not record.prompting.images:
        notes.append(
            "The suspects go by their recorded loss alone. After `truetune audit`, this page has its better list."
        )

    def described(losses: Mapping[str, float], name: str) -> list[dict[str, Any]]:
        found = (
            (rows.get(row_of_example(example, rows)), loss)
            for example, loss in sorted(losses.items(), key=lambda x: -x[1])
        )
        return [row.described() | {name: loss, "images": row.thumbnails} for row, loss in found if row]

    review = review_answers(record.job.name, answers, rows, train, record.job.directions)
    spikes = [
        Spike(
            step,
            messages[step],
            described({x["id"]: x["loss"] / max(x["count"], 1) for x in some}, "loss")[:ROWS_OF_A_SPIKE],
        )
        for step, some in spiked.items()
    ]
    audit = audit or {"rows": described(suspects, "score")}
    return replace(page, notes=notes, reviews=[review] if review else [], audit=audit, spikes=spikes)


def _read_rows(folder: RunFolder, examples: set[str]) -> tuple[dict[str, ShownRow], list[ShownRow], bool]:
    """Returns the rows of these examples by their ids, the first training rows, and whether those are all."""
    wanted = examples | {example.rpartition("#")[0] for example in examples}
    rows, train, count = {}, [], 0
    for each in shown_rows(folder):
        if each.id in wanted:
            rows[each.id] = each
        count += each.split == "train"
        if each.split == "train" and count <= MOST_TRAIN_ROWS:
            train.append(each)
    return rows, train, count <= MOST_TRAIN_ROWS


def _figures(record: RunRecord, summary: dict[str, Any]) -> Iterator[str]:
    method = record.job.method
    for change in task_changes(summary):
        rows = counted(change.difference["rows"], "row")
        yield f"{change.name}: {change.figures}, on {rows}. Change: {change.in_words}."
    first, last = (method.headline_of(summary[name]) for name in ("initial_val", "final_val"))
    examples, steps = counted(summary["val_examples"], "example"), counted(summary["total_steps"], "step")
    change_of_loss = summary["loss_change"] if method.headline == "loss" else None
    yield (
        f"{figure_prefix(summary)}_{method.headline}: {first:.4f} -> {last:.4f}, on {examples}."
        + (f" Change: {with_interval(change_of_loss)}." if change_of_loss else "")
    )
    yield f"Trained with {method_of(record.job)} for {steps}. Step {summary['kept_step']} is kept."


def _curves(record: RunRecord, summary: dict[str, Any], events: list[Event]) -> list[Chart]:
    headline, prefix = record.job.method.headline, figure_prefix(summary)
    names = [
        headline,
        f"{prefix}_{headline}",
        *(f"{prefix}_{change.name}" for change in task_changes(summary)),
        "lr",
        "grad_norm",
    ]
    curves = [Chart(name, {}) for name in dict.fromkeys(names)]
    for event in events:
        metrics = event.metrics
        for curve in curves:
            if curve.name in metrics:
                curve.points[event.data["step"]] = metrics[curve.name]
    return [curve for curve in curves if len(curve.points) > 1]
