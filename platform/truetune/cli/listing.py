"""The tables of `truetune runs` and `truetune sweep`."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from truetune.cli.running import warn
from truetune.errors import InputError, TruetuneError, quote
from truetune.job.grid import Trial, as_override
from truetune.runs import sweeps
from truetune.runs.folder import RunFolder
from truetune.runs.identity import inherited_keys
from truetune.runs.overview import overviews
from truetune.runs.record import read_record
from truetune.storage.location import Location, locate
from truetune.train.selection import Criterion


def table(rows: Sequence[Sequence[object]]) -> str:
    """Returns rows in columns. A cell that would upset a terminal is quoted."""
    cells = [list(map(_shown, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _shown(value: object) -> str:
    return text if (text := str(value)).isprintable() else quote(text, 500)


def list_runs(folder: Location, as_json: bool) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Name the one that holds your jobs' outputs.")
    found = overviews(folder)
    warn(_shown(each.cause) for each in found if each.state == "damaged" and each.cause)
    if as_json:
        print(json.dumps([vars(each) for each in found], indent=2))
    elif not found:
        print(f"{folder} holds no runs.")
    else:
        rows: list[Sequence[object]] = [("run", "state", "steps", "started", "best")]
        for run in found:
            started = f"{datetime.fromtimestamp(run.started):%Y-%m-%d %H:%M}" if run.started else ""
            best = ", ".join(f"{name} {value:.4f}" for name, value in run.best.items())
            steps = f"{run.steps}/{run.total_steps}" if run.total_steps else run.steps
            rows.append((run.output, run.state, steps, started, best and f"{best} at step {run.best_step}"))
        print(table(rows))


def _as_run(trial: Trial, output: str) -> Trial:
    """Returns the trial with the job that its run recorded, where the keys that were left out have their values."""
    folder = RunFolder(locate(output))
    return replace(trial, job=read_record(folder).job) if folder.record.exists() else trial


def show_ranking(result: dict[str, Any], grid: Sequence[Trial], command: list[str], output: str) -> None:
    """Prints a sweep's trials from the best on, and how to train the winner. Raises if there is none."""
    metric, ended = result["best_by"], result["trials"]
    # The grid's trials come first. Those of earlier commands may differ in more keys.
    keys = list(dict.fromkeys(key for each in ended for key in each["overrides"]))
    as_run = [_as_run(trial, each["output"]) for trial, each in zip(grid, ended, strict=False)]
    values = [{key: trial.text_of(key) for key in keys} for trial in as_run]
    values += [{key: as_override(each["overrides"][key]) for key in keys} for each in ended[len(grid) :]]
    standings = {n: sweeps.Standing(x["state"], x["score"], x["step"], share=x["share"]) for n, x in enumerate(ended)}
    order = sweeps.by_promise(standings, Criterion.of(grid[0].job))
    rows: list[Sequence[object]] = [("rank", *keys, metric, "step", "state", "run")]
    for rank, number in enumerate([*order, *(n for n in standings if n not in order)], 1):
        each = standings[number]
        figures = ("-", "-", "-") if each.score is None else (rank, f"{each.score:.4f}", each.step)
        rows.append((figures[0], *values[number].values(), *figures[1:], each.state, ended[number]["output"]))
    print(table(rows))
    if not result["best"]:
        raise TruetuneError(f"No trial finished. The first says: {next(x['cause'] for x in ended if x['cause'])}")
    if failed := sum(each.state == sweeps.FAILED for each in standings.values()):
        warn([f"{failed} of the trials failed, and aren't ranked. The same command tries them again."])
    if RunFolder(locate(output)).record.exists():
        warn([f"{output} holds an earlier run too, and stands for that. For the winner, name {result['best']}."])
    inherited = inherited_keys(grid[0].job, read_record(RunFolder(locate(result["best"]))))
    chosen = [f"{key}={value}" for key, value in values[order[0]].items()]
    chosen += [each for each in inherited if not each.startswith(tuple(keys))]
    own = f"output={locate(output).parent / f'{locate(output).name}-best'}"
    print(f"Best: {result['best']}")
    print(f"To train it by itself: {shlex.join([*command, *chosen, own])}")
