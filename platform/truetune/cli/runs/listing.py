"""The tables of `truetune runs` and `truetune sweep`."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from rich.filesize import decimal

from truetune.cli.running import warn
from truetune.errors import InputError, TruetuneError, quote
from truetune.job.grid import SEED, Trial, as_override
from truetune.job.schema import Job
from truetune.runs import sweeps
from truetune.runs.folder import RunFolder
from truetune.runs.identity import inherited_keys
from truetune.runs.pruning import prune
from truetune.runs.ranking import describe_lead, has_seeds
from truetune.runs.record import read_record
from truetune.runs.results.overview import Overview, overviews
from truetune.storage.location import Location, locate
from truetune.train.selection import Criterion

Values = dict[str, str]  # a trial's value of each key that varies in its sweep, as an override gives it
FROM_THE_DATA = ("epochs", "learning_rate")  # the keys of `train` whose defaults follow from the data


def table(rows: Sequence[Sequence[object]]) -> str:
    """Returns rows in columns. A cell that would upset a terminal is quoted."""
    cells = [list(map(_shown, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _shown(value: object) -> str:
    return text if (text := str(value)).isprintable() else quote(text, 500)


def list_runs(folder: Location, as_json: bool, prunes: bool = False) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Name the one that holds your jobs' outputs.")
    found = overviews(folder)
    if prunes:
        before, found = found, _pruned(folder, found)
        freed = sum(each.size for each in before) - sum(each.size for each in found)
        print(f"Deleted {decimal(max(freed, 0))} of finished runs' checkpoints and gradients.", file=sys.stderr)
    warn(_shown(each.cause) for each in found if each.state == "damaged" and each.cause)
    if as_json:
        print(json.dumps([vars(each) for each in found], indent=2))
    elif not found:
        print(f"{folder} holds no runs.")
    else:
        rows: list[Sequence[object]] = [("run", "state", "steps", "started", "size", "best")]
        for run in found:
            started = f"{datetime.fromtimestamp(run.started):%Y-%m-%d %H:%M}" if run.started else ""
            steps = f"{run.steps}/{run.total_steps}" if run.total_steps else run.steps
            rows.append((run.output, run.state, steps, started, decimal(run.size), _best_of(run)))
        print(table(rows))


def _best_of(run: Overview) -> str:
    if not run.best:
        return ""
    figures = ", ".join(f"{name} {value:.4f}" for name, value in run.best.items())
    kept = "" if run.kept_step in (None, run.best_step) else f" (its model is from step {run.kept_step})"
    return f"{figures} at step {run.best_step}{kept}"


def _pruned(folder: Location, found: list[Overview]) -> list[Overview]:
    """Prunes each finished run, and returns the runs as they are then."""
    records = [read_record(RunFolder(locate(run.output))) for run in found if run.state != "damaged"]
    needed = {str(locate(each.pins.adapter.name).resolve()) for each in records if each.pins.adapter}
    for run in found:
        if run.state == "finished":
            try:
                prune(RunFolder(locate(run.output)), needed)
            except InputError as error:
                warn([_shown(f"{run.output} isn't pruned. {error}")])
    return overviews(folder)


def _as_run(trial: Trial, output: str) -> Trial:
    """Returns the trial with the job that its run recorded, where the keys that were left out have their values."""
    folder = RunFolder(locate(output))
    return replace(trial, job=read_record(folder).job) if folder.record.exists() else trial


def show_ranking(result: dict[str, Any], grid: Sequence[Trial], command: list[str], output: str) -> None:
    """Prints a sweep's settings and trials from the best on, and how to train the winner. Raises if there is none."""
    ended = result["trials"]
    # The grid's trials come first. Those of earlier commands may differ in more keys.
    keys = list(dict.fromkeys(key for each in ended for key in each["overrides"]))
    as_run = [_as_run(trial, each["output"]) for trial, each in zip(grid, ended, strict=False)]
    values = [{key: trial.text_of(key) for key in keys} for trial in as_run]
    values += [{key: as_override(each["overrides"][key]) for key in keys} for each in ended[len(grid) :]]
    if has_seeds(result):
        print(_settings_table(result, values), end="\n\n")
    print(_trials_table(result, values))
    if not result["best"]:
        cause = next((x["cause"] for x in ended if x["cause"]), f"it has no {result['best_by']}.")
        raise TruetuneError(f"No trial finished. The first says: {cause}")
    if failed := sum(each["state"] == sweeps.FAILED for each in ended):
        warn([f"{failed} of the trials failed, and aren't ranked. The same command tries them again."])
    if RunFolder(locate(output)).record.exists():
        warn([f"{output} holds an earlier run too, and stands for that. For the winner, name {result['best']}."])
    if has_seeds(result):
        print(describe_lead(result))
        for line in _passed_over(result, values, Criterion.of(grid[0].job)):
            print(line)
    winner = values[[each["output"] for each in ended].index(result["best"])]
    chosen = _overrides_for(grid[0].job, winner, RunFolder(locate(result["best"])))
    own = f"output={locate(output).parent / f'{locate(output).name}-best'}"
    print(f"Best: {result['best']}")
    print(f"To train it by itself: {shlex.join([*command, *chosen, own])}")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _shared_values(setting: dict[str, Any], values: list[Values]) -> Values:
    """Returns the values that all of a setting's trials have: all but the seed."""
    return {key: text for key, text in values[min(setting["trials"])].items() if key != SEED}


def _settings_table(result: dict[str, Any], values: list[Values]) -> str:
    keys = _shared_values(result["settings"][0], values)
    rows: list[Sequence[object]] = [("rank", *keys, f"mean {result['best_by']}", "spread", "seeds", "state")]
    for rank, setting in enumerate(result["settings"], 1):
        seeds = len(setting["seeds"])
        count = f"{seeds} of {seeds + setting['lacking']}" if setting["lacking"] else seeds
        figures = _figure(setting["mean"]), _figure(setting["spread"]), count, setting["state"]
        rows.append(("-" if setting["mean"] is None else rank, *_shared_values(setting, values).values(), *figures))
    return table(rows)


def _trials_table(result: dict[str, Any], values: list[Values]) -> str:
    """Returns the trials, each with the rank of its setting."""
    rows: list[Sequence[object]] = [("rank", *values[0], result["best_by"], "step", "state", "run")]
    for rank, setting in enumerate(result["settings"], 1):
        for number in setting["trials"]:
            trial = result["trials"][number]
            place, step = ("-", "-") if trial["score"] is None else (rank, trial["step"])
            figures = _figure(trial["score"]), step, trial["state"], trial["output"]
            rows.append((place, *values[number].values(), *figures))
    return table(rows)


def _passed_over(result: dict[str, Any], values: list[Values], criterion: Criterion) -> Iterator[str]:
    """Yields a sentence on each finished setting that has a better mean than the winner, and lost for its seeds."""
    winner, *others = result["settings"]
    for setting in others:
        if setting["state"] != sweeps.FINISHED or setting["mean"] is None:
            continue
        if criterion.cost(setting["mean"]) >= criterion.cost(winner["mean"]):
            continue
        states = {result["trials"][number]["state"] for number in setting["trials"]}
        if sweeps.DIVERGED in states:
            cause = "it diverged with another seed."
        elif sweeps.FAILED in states:
            cause = "one of its seeds failed."
        else:
            cause = f"it has too few seeds. Try it with --try {SEED}={','.join(map(str, winner['seeds']))}."
        label = " ".join(f"{key}={_shown(text)}" for key, text in _shared_values(setting, values).items())
        yield f"{label} scores better, but {cause}"


def _overrides_for(job: Job, tried: Values, run: RunFolder) -> list[str]:
    """Returns the overrides with which a new run of the job is the same as a trial's run."""
    record = read_record(run)
    inherited = dict(each.split("=", 1) for each in inherited_keys(job, record))
    # The release that trained it may have chosen these otherwise than a new run would.
    left_out = [name for name in FROM_THE_DATA if name not in job.train.model_fields_set]
    inherited |= {f"train.{name}": as_override(getattr(record.job.train, name)) for name in left_out}
    inside_tried = tuple(f"{key}." for key in tried)
    rest = {key: text for key, text in inherited.items() if not f"{key}.".startswith(inside_tried)}
    return [f"{key}={text}" for key, text in (tried | rest).items()]
