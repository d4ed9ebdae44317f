"""A sweep's standings, which follow from its trials' run folders, and sweep.json, which shows them."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.errors import InputError, quote
from truetune.job.grid import TRIALS, Trial
from truetune.runs.folder import RunFolder, read_json, write_json
from truetune.runs.record import read_record
from truetune.storage.location import Location, locate
from truetune.train.selection import Criterion

FORMAT_VERSION = 1
SWEEP = "sweep.json"
FINISHED, STOPPED, DIVERGED, FAILED, WAITING = "finished", "stopped", "diverged", "failed", "waiting"


@dataclass(frozen=True)
class Standing:
    """How a trial has done, or a setting with all its seeds."""

    state: str
    score: float | None = None
    step: int | None = None  # of the score
    cause: str | None = None  # of a failure
    share: float = 1  # of its steps that it had taken, by the score
    lacking: int = 0  # of a setting: how many more seeds should have a score


def folder_of(trial: Trial) -> RunFolder:
    return RunFolder(locate(str(trial.job.output)).absolute())


def shares(trials: int, halving: bool) -> list[float]:
    """Returns the share of its steps that a trial has taken after each round. Halving leaves at most two to finish."""
    pauses = max(1, math.ceil(math.log2(trials)) - 1) if halving and trials > 1 else 0
    return [0.5**rounds_left for rounds_left in range(pauses, -1, -1)]


def standing(trial: Trial, share: float = 1) -> Standing:
    """Returns a trial's state and score, read from its folder, for the round that ends at `share` of its steps."""
    folder, metric = folder_of(trial), Criterion.of(trial.job).metric
    notes = read_record(folder).sweep if folder.record.exists() else None
    if notes and (paused := notes.pauses.get(str(share))):
        return Standing(
            STOPPED, trial.job.method.shown(paused)[metric], int(paused["step"]), share=paused.get("share", share)
        )
    if folder.summary.exists():
        summary = read_json(folder.summary)
        if summary["diverged"]:
            return Standing(DIVERGED, cause="Its model predicts nothing.")
        final = trial.job.method.shown({f"val_{name}": value for name, value in summary["final_val"].items()})
        return Standing(FINISHED, final.get(metric), summary["kept_step"])
    if notes and notes.diverged:
        return Standing(DIVERGED, cause=notes.diverged)
    return Standing(WAITING)


def ranked(standings: dict[int, Standing], criterion: Criterion) -> list[int]:
    """Returns the keys of the standings that have a score, the best first. In a tie, the earlier one wins.

    A setting that lacks seeds is behind those that lack fewer, since its mean leaves out what may be its worst.
    """
    places = [(x.lacking, criterion.cost(x.score), number) for number, x in standings.items() if x.score is not None]
    return [number for *_, number in sorted(places)]


def survivors(standings: dict[int, Standing], share: float, criterion: Criterion) -> list[int]:
    """Returns the better half of a round's settings. One that an earlier command took further isn't judged."""
    ahead = [number for number, each in standings.items() if each.score is not None and each.share > share]
    judged = {number: each for number, each in standings.items() if number not in ahead}
    return sorted(ahead + ranked(judged, criterion)[: math.ceil(len(judged) / 2)])


def by_promise(standings: dict[int, Standing], criterion: Criterion) -> list[int]:
    """As `ranked`, but a score from a later round counts for more."""

    def progress(number: int) -> tuple[int, bool, float]:
        return standings[number].lacking, standings[number].state != FINISHED, -standings[number].share

    return sorted(ranked(standings, criterion), key=progress)


def sweep_id(folder: Location) -> str:
    return read_sweep(folder)["id"] if (folder / SWEEP).exists() else uuid.uuid4().hex


def last_winner(folder: Location, trials: Sequence[Trial]) -> int | None:
    """Returns which of the trials sweep.json names as the best, if it is still finished."""
    best = read_sweep(folder)["best"] if (folder / SWEEP).exists() else None
    named = (number for number, trial in enumerate(trials) if best and trial.folder_name == locate(best).name)
    return next((number for number in named if standing(trials[number]).state == FINISHED), None)


def read_sweep(folder: Location) -> dict[str, Any]:
    sweep = read_json(folder / SWEEP)
    if sweep.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{folder / SWEEP}: format_version is {quote(sweep.get('format_version'))}, but this release reads "
            f"{FORMAT_VERSION}. Upgrade Truetune, or set another output."
        )
    return sweep


def write_sweep(
    folder: Location,
    own_id: str,
    trials: Sequence[Trial],
    standings: dict[int, Standing],
    best: int | None,
    of_settings: dict[str, Any],
) -> dict[str, Any]:
    """Writes sweep.json, with `Ranking.report`'s keys as `of_settings`, and returns what it holds."""
    sweep = {
        "format_version": FORMAT_VERSION,
        "id": own_id,
        "best_by": Criterion.of(trials[0].job).metric,
        "best": None if best is None else trials[best].job.output,
        "trials": [_entry(trial, standings.get(number, Standing(WAITING))) for number, trial in enumerate(trials)],
        **of_settings,
    }
    write_json(folder / SWEEP, sweep)
    return sweep


def _entry(trial: Trial, found: Standing) -> dict[str, Any]:
    results = {key: getattr(found, key) for key in ("state", "score", "step", "cause", "share")}
    return {"overrides": trial.overrides, "seed": trial.job.train.seed, "output": trial.job.output} | results


def run_named(path: Location) -> RunFolder:
    """Returns the run that a folder stands for: itself, or if it holds just a sweep, the winner."""
    if RunFolder(path).record.is_file() or not (path / SWEEP).is_file():
        return RunFolder(path)
    if not (best := read_sweep(path)["best"]):
        raise InputError(f"{path}: the sweep has no winner yet. Run it again to finish it, or name one of its trials.")
    return RunFolder(path / TRIALS / locate(best).name)
