"""`truetune audit`: lists the rows whose targets are probably wrong."""

import json
import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from truetune.cli.diagnosis.run_model import RunModel, finished_run, refuse_images
from truetune.cli.progress import RunDisplay
from truetune.diagnosis.audit import conflicts, near_duplicates, recorded_losses, suspicion, usable_rows
from truetune.errors import InputError, printable, quote
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.runs.report.findings import keep_finding, kept_finding
from truetune.runs.report.rows import shown_rows
from truetune.runs.results.summary import read_summary
from truetune.session.display import Display

SHOWN_CHARACTERS = 300
IN_A_REPORT = 20  # the most of each list
LONGEST_ANSWER = 256  # tokens; a longer one says no more of whether a target is wrong


def audit_run(run: str, top: int, as_json: bool) -> None:
    folder = finished_run(run)
    with ExitStack() as stack:
        found = audit_of(folder, top, Display(stack.enter_context(RunDisplay()).show), stack)
    print(json.dumps(found) if as_json else "\n".join(_describe(found, run, top)), flush=True)


def audit_of(folder: RunFolder, top: int, display: Display, resources: ExitStack) -> dict[str, Any]:
    """Returns what `--json` prints, and keeps the first of it for the run's report."""
    method, kept = read_record(folder).job.method, read_summary(folder)["kept_step"]
    if method.rows == "prompts":
        raise InputError(
            f"{folder.path}: it learnt from its own answers, so its rows have no targets to audit. "
            "`truetune report` shows the answers that score worst."
        )
    refuse_images(folder, "audit")
    rows, model = usable_rows(folder, shown_rows(folder)), RunModel(folder, display, resources)
    if method.rows != "targets":  # such a loss already judges a row's answers, and needs the model at its start
        losses = recorded_losses(folder, rows, kept)
        scores = [fmean(losses.get(each.id, [0])) for each in rows]
        if unseen := len(rows) - len(losses):
            display.warn(
                f"{unseen:,} of the {len(rows):,} rows have no loss after the run's first quarter, and come last."
            )
    else:
        scores = suspicion(folder, rows, kept, model.losses)
    ranked = sorted(zip(scores, rows, strict=True), key=lambda pair: -pair[0])[: max(top, IN_A_REPORT)]

    answers = kept_finding(folder, "own-answers") or {}
    unanswered = [
        each for _, each in ranked[:top] if each.prompt and each.id not in answers and each.row.good is not False
    ]
    longest = max((len(each.target.encode()) for each in unanswered), default=0)
    answered = model.answers(
        [each.row for each in unanswered], LONGEST_ANSWER if longest > 4 * LONGEST_ANSWER else None
    )
    answers |= {each["id"]: each["answer"] for each in answered}
    keep_finding(folder, "own-answers", answers)
    found = {
        "rows": [{"id": x.id, "score": score} | x.described() | {"answer": answers.get(x.id)} for score, x in ranked],
        "conflicts": [] if method.rows != "targets" else conflicts(rows),
        "near_duplicates": near_duplicates(rows),
    }
    keep_finding(folder, "audit", {name: each[:IN_A_REPORT] for name, each in found.items()})
    return found | {"rows": found["rows"][:top]}


def row_lines(row: dict[str, Any]) -> Iterator[str]:
    """Yields a ranked row's lines for a terminal. Of a long prompt they have the end, where rows differ."""
    yield printable(f"{row['score']:7.3f}  {row['place']}, {row['split']}, id {quote(row['id'])}")
    prompt = row["prompt"] if len(row["prompt"]) <= SHOWN_CHARACTERS else f"...{row['prompt'][-SHOWN_CHARACTERS:]}"
    for name, text in {"prompt": prompt, "target": row["target"], "model": row.get("answer")}.items():
        if text:
            yield f"{name:>15}: {quote(text, 2 * SHOWN_CHARACTERS)}"


def _describe(found: dict[str, Any], run: str, top: int) -> Iterator[str]:
    yield "The rows whose targets are the likeliest to be wrong:"
    for row in found["rows"]:
        yield from row_lines(row)
    if found["conflicts"]:
        yield f"Prompts with several targets: {len(found['conflicts']):,}"
    for each in found["conflicts"][:top]:
        yield f"  {quote(each['prompt'], SHOWN_CHARACTERS)}"
        yield from (printable(f"    {row['place']}: {quote(row['target'], 100)}") for row in each["rows"][:5])
    if found["near_duplicates"]:
        yield f"Validation rows that are nearly training rows: {len(found['near_duplicates']):,}"
    for each in found["near_duplicates"][:top]:
        for row, indent in ((each["val"], "  "), (each["train"], "    like ")):
            yield printable(f"{indent}{row['place']}: {quote(row['prompt'] or row['target'], 100)}")
    forget = f"truetune forget {shlex.quote(run)} --id ID... --output FOLDER"
    yield f"Next: correct the wrong rows and import them again, or run: {forget}"
