"""Keeps what `truetune eval` has measured of each run in that run's folder, and sends it to MLflow."""

import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.cli.running import warn
from truetune.errors import InputError, TruetuneError, first_line
from truetune.evaluation.comparison import Scores
from truetune.evaluation.evaluator import Candidate
from truetune.preflight.named_models import run_folder_of
from truetune.preflight.row_origin import origin_of
from truetune.preflight.seen_rows import ChosenRows
from truetune.runs.folder import RunFolder
from truetune.runs.record import RunRecord, read_record
from truetune.runs.results.figures import Figure, keep_figure, read_figures, short_hash
from truetune.runs.results.summary import read_summary
from truetune.storage.location import locate
from truetune.tracking.figures import Unreachable, send_without_delay
from truetune.tracking.sync import recorded_store


@dataclass(frozen=True)
class _Measured:
    """One run's figures."""

    name: str  # as the user gave it
    folder: RunFolder
    record: RunRecord
    figures: list[Figure]


def track_figures(
    candidates: Sequence[Candidate], scores: Sequence[Scores], rows: ChosenRows, max_new_tokens: int | None
) -> None:
    """Keeps and sends the figures of the models that are runs. A folder or a store that fails only causes a warning."""
    runs = [_measured(*model, rows, max_new_tokens) for model in zip(candidates, scores, strict=True)]
    kept = [(run, *_keep(run)) for run in runs if run]  # all of them, before a store can keep anyone waiting
    outages: dict[str, str] = {}
    for run, figures, is_kept in kept:
        if problem := _send(run, figures, outages):
            command = f"truetune sync {shlex.quote(str(run.folder.path))}"
            fix = f"Nothing is lost: run `{command}`" if is_kept else "Run this command again when it has the run"
            warn([f"MLflow lacks the figures of {run.name} ({problem}). {fix}."])
        else:
            print(f"{run.name}: MLflow has {', '.join(each.name for each in run.figures)}.", file=sys.stderr)


def _measured(candidate: Candidate, scores: Scores, rows: ChosenRows, max_new_tokens: int | None) -> _Measured | None:
    """Returns a model's figures, or None if it is no finished run."""
    if not ((folder := run_folder_of(candidate.name)) and folder.summary.exists()):
        return None
    record = read_record(folder)
    of_all: dict[str, Any] = {
        "left_out": rows.left_out and short_hash(sorted(rows.left_out)),  # the other models have a say in that
        "chat_template": candidate.files.chat_template and short_hash(candidate.files.chat_template),
        "unrounded_adapter": locate(candidate.name) == folder.adapter,
    }
    measures: list[tuple[str, Any, dict[str, Any]]] = []
    if scores.loss is not None:
        measures.append(("loss", {"mean": scores.loss}, of_all))
    scorers = candidate.task.scorers
    of_answers = of_all | {"max_new_tokens": max_new_tokens} | _how_answered(candidate)
    of_scorer = {each.name: {"answer": scorers.pattern, "scorer": each.pin} for each in scorers.each} if scorers else {}
    measures += [(name, found, of_answers | of_scorer.get(name, {})) for name, found in scores.intervals.items()]
    shared: dict[str, Any] = {
        "run_id": record.run_id,
        "step": read_summary(folder)["kept_step"],
        "origin": origin_of(rows, record),
        "manifest": rows.manifest.file.name.encode(errors="replace").decode(),
        "sha256": rows.manifest.sha256,
        "rows": len(rows),
    }
    figures = [
        Figure(**shared, **found, metric=name, conditions={key: value for key, value in conditions.items() if value})
        for name, found, conditions in measures
    ]
    return _Measured(candidate.name, folder, record, figures)


def _how_answered(candidate: Candidate) -> dict[str, Any]:
    """Returns what decides a model's answers, beside its weights and the rows."""
    constraint, world = candidate.task.constraint, candidate.task.world
    found = {"sampler": candidate.server and "vllm", "constraint": constraint and short_hash(constraint.grammar)}
    if world:
        functions = [(each.name, each.pin) for each in (*world.tools, world.env) if each]
        found["episodes"] = short_hash([functions, world.settings.max_turns, world.settings.max_reply])
    return found


def _keep(run: _Measured) -> tuple[list[Figure], bool]:
    """Returns the figures to send, with those of earlier commands, and whether the run's folder has them all."""
    try:
        for figure in run.figures:
            first = keep_figure(run.folder, figure)
            if not math.isclose(first.mean, figure.mean, rel_tol=1e-4, abs_tol=1e-6):
                warn([f"{run.name}: {figure.name} was {first.mean:.4f} when it was first measured, and stays so."])
        return read_figures(run.folder, run.record.run_id), True
    except (OSError, TruetuneError) as error:
        warn([f"{run.folder.figures}: can't keep the figures ({first_line(error)}), so only MLflow gets them."])
        return run.figures, False


def _send(run: _Measured, figures: list[Figure], outages: dict[str, str]) -> str | None:
    """Returns what went wrong, if anything did. A store that fails is noted in `outages`, and isn't asked again."""
    try:
        uri = recorded_store(run.folder)
    except InputError as error:
        return str(error).rstrip(".")
    if uri not in outages:
        try:
            return None if send_without_delay(uri, run.record, figures) else "its store doesn't have the run"
        except Unreachable as error:
            outages[uri] = str(error)
    return outages[uri]
