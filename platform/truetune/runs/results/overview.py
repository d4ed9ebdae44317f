"""How far each run in a folder has come, from its files alone."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from truetune.errors import InputError
from truetune.job.grid import TRIALS
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.record import read_record
from truetune.runs.results.summary import read_summary
from truetune.signals.log_files import LogReader
from truetune.storage.location import Location, files_in
from truetune.train.selection import Criterion

PLACES = ("run.json", "[!.]*/run.json", f"{TRIALS}/*/run.json", f"[!.]*/{TRIALS}/*/run.json")


@dataclass(frozen=True)
class Overview:
    output: str
    state: str  # finished, diverged, running, failed, stopped or damaged
    name: str | None = None
    started: float | None = None
    steps: int = 0
    total_steps: int | None = None
    best_step: int | None = None  # by train.best_by
    best: dict[str, float] = field(default_factory=dict)  # the loss and the task metrics at that step
    cause: str | None = None  # of an early end
    size: int = 0  # in bytes, without any sweep's trials
    kept_step: int | None = None  # the one whose weights a finished run saved


def overviews(folder: Location) -> list[Overview]:
    """Returns the folder's own run, those in it and their sweeps' trials, from the oldest on."""
    found = []
    for path in sorted({each.parent for pattern in PLACES for each in folder.glob(pattern)}):
        try:
            found.append(_overview(RunFolder(path)))
        except InputError as error:
            found.append(Overview(str(path), "damaged", cause=str(error)))
        except Exception as error:  # whatever is wrong with one run, the others are listed
            found.append(Overview(str(path), "damaged", cause=f"{path}: can't be read as a run ({error!r})."))
    return sorted(found, key=lambda each: each.started or time.time())


def _overview(folder: RunFolder) -> Overview:
    record, steps, validations = read_record(folder), 0, {}
    job, logs = record.job, folder.first_workers_logs()
    for event in (each for each in LogReader().new_events(logs) if "raw_message" not in each.data):
        if event.event_type == "training_step":
            steps = event.data["step"]
        elif event.event_type == "validation":
            validations[event.data["step"]] = event.data
    cause = kept_step = None
    if folder.summary.exists():
        summary = read_summary(folder)
        state, steps = "diverged" if summary["diverged"] else "finished", summary["total_steps"]
        kept = {f"val_{name}": value for name, value in summary["final_val"].items()}
        validations.setdefault(kept_step := summary["kept_step"], kept | {"step": kept_step})  # if its logs are gone
    elif folder.failure.exists():
        failure = read_json(folder.failure)
        state, cause = "failed" if failure["status"] == "FAILED" else "stopped", failure["cause"]
        state = "diverged" if record.sweep and record.sweep.diverged else state
    else:
        state = "running" if folder.path.is_locked() else "stopped"
    criterion = Criterion.of(job)
    validations = {step: job.method.shown(point) for step, point in validations.items()}
    step = criterion.best_step(list(validations.values())) if job.data.val else None
    names = [criterion.metric, f"val_{job.method.headline}"]
    if job.eval:
        names += [f"val_{metric.rpartition(':')[2]}" for metric in job.eval.metrics]
    best = {name: validations[step][name] for name in names if step and name in validations[step]}
    time.localtime(record.started)  # raises if it is no date
    total = int(record.used.get("total_steps", 0)) or None
    return Overview(
        str(folder.path), state, job.name, record.started, steps, total, step, best, cause, _size_of(folder), kept_step
    )


def _size_of(folder: RunFolder) -> int:
    """Returns the bytes of a run's files. A sweep's trials are runs of their own."""
    size = 0
    for name, file in files_in(folder.path).items():
        with suppress(FileNotFoundError):  # a running command has deleted it
            size += 0 if name.startswith(f"{TRIALS}/") else file.stat().st_size
    return size
