"""Writes what a reviewer reads on an MLflow run's page: its description, and tables of samples and problems."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from truetune.data.conversation import transcript
from truetune.errors import counted
from truetune.evaluation import label_figures
from truetune.runs.departures import describe_departures
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.record import RunRecord
from truetune.runs.results.answers import before_and_after
from truetune.runs.results.card import code
from truetune.runs.results.summary import read_summary
from truetune.runs.results.verdict import has_validation, method_of, task_changes, verdict
from truetune.signals.digest import Digest, Problem
from truetune.signals.event import Event
from truetune.tracking.rows import HELD_BACK, failure_to_send

MAX_DESCRIPTION = 7900  # characters; a tag takes 8,000
SAMPLES, ANSWERS, PROBLEMS, JOB = "samples.json", "answers.json", "warnings.json", "job.yaml"
ROLLOUTS, ROLLOUT_STEPS = "rollouts.json", 100
NOTE, NOTE_CHECKSUM = "mlflow.note.content", "truetune.description"
SAMPLE_COLUMNS = ("prompt", "target", "before", "after", "id")
SHOWN = 3  # problems in the description

Row = dict[str, Any]
Tables = dict[str, list[Row]]  # by the artifact's name


def send_review(client: Any, run_id: str, description: Iterable[str], problems: list[Problem], tables: Tables) -> None:
    """Sends the description and the tables, replacing earlier ones. MLflow's own `log_table` would append."""
    from mlflow.entities import RunTag

    listed = [{"kind": each.kind, "step": each.step, "times": each.count, "message": each.message} for each in problems]
    tables = {name: rows for name, rows in (tables | {PROBLEMS: listed}).items() if rows}
    for name, rows in tables.items():
        table = {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}
        client.log_text(run_id, json.dumps(table), name)
    text = "\n".join(description)
    text = text if len(text) <= MAX_DESCRIPTION else text[:MAX_DESCRIPTION].rpartition("\n")[0]
    tags = {"mlflow.loggedArtifacts": json.dumps([{"path": name, "type": "table"} for name in tables])}
    tags |= description_tags(client, run_id, text)
    client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)


def description_tags(client: Any, run_id: str, text: str) -> dict[str, str]:
    """Returns the tags that give a run this description, or none if a reviewer has written their own."""
    current = client.get_run(run_id).data.tags
    is_ours = NOTE not in current or current.get(NOTE_CHECKSUM) == _checksum(current[NOTE])
    return {NOTE: text, NOTE_CHECKSUM: _checksum(text)} if is_ours else {}


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def tables_of(folder: RunFolder, inferences: list[Event]) -> Tables:
    """Returns the tables of rows and of the model's answers to them."""
    return {ANSWERS: answers_of(folder), ROLLOUTS: rollouts_in(inferences), SAMPLES: samples_in(inferences)}


def samples_in(events: Iterable[Event]) -> list[Row]:
    """Returns a row for each sampled prompt, with the model's answers before and after training."""
    rows: dict[str, Row] = {}
    for data in (event.data for event in events if event.event_type == "inference" and "when" in event.data):
        row = rows.setdefault(data["id"], {key: data.get(key, "") for key in SAMPLE_COLUMNS})
        row[data["when"]] = data["output"]
    return list(rows.values())


def rollouts_in(events: Iterable[Event]) -> list[Row]:
    """Returns the answers that the model sampled for one prompt in each of some evenly spaced steps."""
    by_step = {event.data["step"]: event.data["answers"] for event in events if "answers" in event.data}
    steps = sorted(by_step)
    chosen = sorted({*steps[:: len(steps) // ROLLOUT_STEPS + 1], *steps[-1:]})
    return [{"step": step} | row for step in chosen for row in by_step[step]]


def answers_of(folder: RunFolder) -> list[Row]:
    """Returns a finished run's scored answers before and after, by their change in each metric, the worst first."""
    summary = read_summary(folder) if folder.summary.exists() else {}
    if not summary.get("eval"):
        return []
    signs = {name: -1 if each["better"] == "lower" else 1 for name, each in summary["eval"]["metrics"].items()}
    signs = {name: signs[name] for name in signs if name not in label_figures.NAMES}  # no single row has those

    def gains(pair: tuple[Row, Row]) -> list[float]:
        before, after = ({name: score or 0 for name, score in row["scores"].items()} for row in pair)
        changes = [sign * (after[name] - before[name]) for name, sign in signs.items()]
        return [min(changes) >= 0, *changes, *(sign * after[name] for name, sign in signs.items())]

    return [
        {
            "prompt": after["prompt"],
            "reference": after["reference"],
            "before": before["answer"],
            "after": after["answer"],
            **({"turns after": transcript(after["turns"])} if "turns" in after else {}),
        }
        | {
            f"{name} {when}": row["scores"][name]
            for name in signs
            for when, row in (("before", before), ("after", after))
        }
        | {f"{name} says": reason for name, reason in after.get("reasons", {}).items()}
        | {"id": after["id"]}
        for before, after in sorted(before_and_after(folder, summary["kept_step"]), key=gains)
    ]


def describe_run(
    folder: RunFolder, record: RunRecord, digest: Digest, problems: list[Problem], tables: Tables | None
) -> Iterator[str]:
    """Yields the lines of a run's description. `tables` is None if the store gets no rows."""
    job, pins = record.job, record.pins
    if folder.summary.exists():
        summary = read_summary(folder)
        before, after = summary["initial_val"], summary["final_val"]
        tasks = "".join(f"{each.name} {each.figures.replace('->', '→')}; " for each in task_changes(summary))
        tasks += "".join(f"{name.replace('_', ' ')} {after[name]:.1%}; " for name in job.method.highlights)
        kept = summary["kept_step"]
        first, last = job.method.headline_of(before), job.method.headline_of(after)
        shipped = job.method.headline_of(after | (summary.get("shipped_val") or {}))
        other = (
            f"answers of {before['answer_length']:.1f} → {after['answer_length']:.1f} tokens"
            if job.method.rollouts
            else f"token accuracy {before['accuracy']:.1%} → {after['accuracy']:.1%}"
        )
        split = "validation" if has_validation(summary) else "train"
        yield (
            f"**{verdict(summary, job.method)}:** {tasks}{split} {job.method.headline} {first:.4f} → {last:.4f}"
            + (f" ({shipped:.4f} as saved)" if shipped != last else "")
            + f", {other}, "
            f"in {counted(summary['total_steps'], 'step')} and {summary['total_training_time_s']:,.0f} s"
            + (f", of which step {kept:,} is kept" if kept != summary["total_steps"] else "")
            + ("." if has_validation(summary) else ". With no val manifest, those are of train rows.")
        )
    elif folder.failure.exists():
        failure = failure_to_send(read_json(folder.failure), with_rows=tables is not None)
        yield f"**It {'failed' if failure['status'] == 'FAILED' else 'was stopped'}:** {code(failure['cause'], 600)}"
    else:
        yield "**It has not finished.**"
    manifests = [(key.partition(".")[0], pin) for key, pin in pins.manifests.items()]
    method = "from scratch" if job.model.from_scratch else method_of(job)
    trained_on, *more = (pin for split, pin in manifests if split == "train")
    # MLflow folds all but the first few lines away.
    yield ""
    yield (
        f"{code(pins.model.name)}, {method}, on {code(trained_on.path)}{f' and {len(more)} more' if more else ''}. "
        f"Warnings and anomalies: {len(problems) or 'none'}."
    )
    yield ""
    yield f"- **Model's pin:** {code(pins.model.pin)}"
    if start := pins.adapter:
        parent = f"; the run whose `truetune.run_id` is {code(start.parent_run_id)}" if start.parent_run_id else ""
        yield f"- **Went on from:** {code(start.name)}; pin {code(start.pin)}{parent}"
    if teacher := pins.teacher:
        yield f"- **Teacher:** {code(teacher.name)}; pin {code(teacher.pin)}"
    for split, pin in manifests[:10]:
        size = counted(pin.examples, "example")
        yield f"- **{split.capitalize()}:** {code(pin.path)}, {size}; SHA-256 {code(pin.sha256)}"
    device, speed, peak = record.device, digest.latest.get("tokens_per_sec"), digest.latest.get("peak_memory_mb")
    if device and speed:
        memory = f", in {peak:,} MiB a worker" if peak else ""
        yield f"- **Ran on:** {code(device['name'])} in {device['precision']}; lately {speed:,.0f} tokens/s{memory}"
    if folder.summary.exists() and summary.get("eval"):
        yield from (f"- **Change in {each.name}:** {each.in_words}" for each in task_changes(summary))
    if tables is None:
        why = "`mlflow.rows` is false" if job.mlflow.rows is False else "this store may be on another machine"
        yield (
            "- **Held back:** the rows' text, answers to them, the logs, and the text of warnings and errors, because "
            f"{why}. They are in {code(str(folder.path))}. To send them, run the job again with `mlflow.rows=true` and "
            "this store as `mlflow.tracking_uri`. A finished run isn't trained again."
        )
    else:
        if tables[ANSWERS]:
            yield f"- **Scored answers,** those that got worse first: Artifacts, {ANSWERS}"
        if job.method.rollouts:
            yield f"- **Answers that it trained on,** step by step: Artifacts, {ROLLOUTS}"
        if tables[SAMPLES]:
            yield f"- **Answers** before and after: Artifacts, {SAMPLES}"
    yield from _problems(problems)
    if record.departures:
        yield f"- **Reproduce:** run the same program again. {describe_departures(record)}"
    else:
        yield f"- **Reproduce:** download {JOB} from Artifacts, and run `truetune train {JOB} output=runs/again`"


def describe_log(paths: Sequence[str], digest: Digest, problems: list[Problem]) -> Iterator[str]:
    yield f"Read by `truetune logs` from {', '.join(map(code, paths[:10]))}."
    yield ""
    for name, series in digest.curves.items():
        if series.count:
            size = counted(series.count, "point")
            yield f"- **{name}:** {series.points[0][1]:.5g} → {series.last[1]:.5g}, over {size}"
    if problems != digest.problems:
        yield (
            "- **Held back:** the text of warnings and errors, because this store may be on another machine. "
            "`truetune logs` shows it, and sends it to a store on its own machine."
        )
    yield from _problems(problems)


def _problems(problems: list[Problem]) -> Iterator[str]:
    if problems:
        yield f"- **Warnings and anomalies:** Artifacts, {PROBLEMS}"
    for problem in [each for each in problems if each.message != HELD_BACK][:SHOWN]:
        yield f"    - {code(problem.message, 200)}"
