"""Finds what earlier commands left in a sweep's folder: runs of this grid's trials, and other trials that finished."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from truetune.errors import InputError
from truetune.job.grid import SEED, Trial
from truetune.job.schema import TEACHER, Job, flatten
from truetune.preflight.comparability import data_of
from truetune.preflight.inputs import Inputs
from truetune.runs.folder import RunFolder
from truetune.runs.identity import as_recorded
from truetune.runs.record import read_record
from truetune.runs.sweeps import DIVERGED, FINISHED, standing
from truetune.runs.verification import recorded_job
from truetune.storage.location import locate

# The entries of an identity that are hashes, with the keys of a job that say what was hashed.
PINNED_KEYS = {
    "model": ("model.name", "model.revision"),
    TEACHER: (f"{TEACHER}.name", f"{TEACHER}.revision"),
    "data.train.sha256": ("data.train",),
}


@dataclass(frozen=True)
class _Run:
    """A trial that has begun."""

    name: str  # of its folder
    job: Job
    identity: dict[str, Any]  # with the defaults that it took
    tried: list[str]  # the keys that its own grid tried


def place_trials(grid: Sequence[Trial], inputs_of: Callable[[Trial], Inputs]) -> tuple[list[Trial], list[Trial]]:
    """Returns the grid's trials, each in the folder of any run of the same job; and the earlier trials to rank.

    Those are the finished ones, and any seed of a ranked setting that diverged, since that counts against the setting.
    """
    if not (runs := _runs_beside(grid[0])):
        return list(grid), []
    own_names = {trial.folder_name for trial in grid}
    others = {run.name: run for run in runs if run.name not in own_names}
    begun, placed = {run.name for run in runs}, []
    for trial in grid:
        if trial.folder_name in begun:
            placed.append(trial)
        elif run := _run_of(trial, others.values(), inputs_of):
            del others[run.name]
            placed.append(trial.in_folder(run.name, run.job.name))
        else:
            placed.append(_reading_data_like(trial, runs))
    placed = _with_settings(placed, {run.name: run for run in runs}, inputs_of)
    states = [(run, standing(_as_trial(run, placed[0], [])).state) for run in others.values()]
    earlier = [run for run, state in states if state == FINISHED]
    settings = {trial.setting for trial in placed} | {_setting(run.identity) for run in earlier}
    earlier += [run for run, state in states if state == DIVERGED and _setting(run.identity) in settings]
    keys = _keys_that_vary(earlier, placed[0], inputs_of(placed[0])) if earlier else []
    trials = _each_seed_once([*placed, *(_as_trial(run, placed[0], keys) for run in earlier)])
    return trials[: len(placed)], trials[len(placed) :]


def _setting(identity: dict[str, Any]) -> str:
    """Returns what the seeds of a setting share. With a mixture of data, the default packs follow from the seed."""
    shared = {key: value for key, value in identity.items() if key not in (SEED, "train.packs_per_step")}
    return json.dumps(shared, sort_keys=True)


def _each_seed_once(trials: list[Trial]) -> list[Trial]:
    """Parts the trials that have one setting and one seed, as when a sweep tries cluster.workers."""
    counts, parted = Counter[tuple[str, int]](), []
    for trial in trials:
        key = trial.setting, trial.job.train.seed
        counts[key] += 1
        parted.append(replace(trial, setting=f"{trial.setting} {counts[key]}"))
    return parted


def _with_settings(grid: list[Trial], runs: dict[str, _Run], inputs_of: Callable[[Trial], Inputs]) -> list[Trial]:
    """Returns the trials with their identities as their settings, so that earlier runs of other seeds join them.

    A new seed takes the keys that the job leaves out from a seed that has begun, whose defaults may have been others.
    """
    begun = {trial.setting: trial for trial in grid if trial.folder_name in runs}
    new = {trial.setting: trial for trial in grid if trial.setting not in begun}
    identities = {setting: _settled_identity(trial, inputs_of(trial)) for setting, trial in new.items()}
    found = []
    for trial in grid:
        if trial.folder_name in runs:
            found.append(replace(trial, setting=_setting(inputs_of(trial).identity)))
        elif sibling := begun.get(trial.setting):
            job = as_recorded(trial.job, runs[sibling.folder_name].job)
            found.append(replace(trial, job=job, setting=_setting(inputs_of(sibling).identity)))
        else:
            found.append(replace(trial, setting=_setting(identities[trial.setting])))
    return found


def _runs_beside(trial: Trial) -> list[_Run]:
    runs, parent = [], locate(str(trial.job.output)).parent
    for name in sorted(path.name for path in parent.glob("*")):
        folder = RunFolder(parent / name)
        if folder.record.is_file() and (record := read_record(folder)).began:
            tried = list(record.sweep.overrides) if record.sweep else []
            runs.append(_Run(name, recorded_job(record), record.identity | record.job.identity(), tried))
    return runs


def _run_of(trial: Trial, runs: Iterable[_Run], inputs_of: Callable[[Trial], Inputs]) -> _Run | None:
    """Returns the run that the trial would resume, however its values were spelt then."""
    identity = cache(lambda: _settled_identity(trial, inputs_of(trial)))
    for run in runs:
        # A resumed job takes the keys that it leaves out from the run, but a value that a grid tried is no default.
        tried = [*trial.values, *run.tried]
        if any(_overlap(key, each) for key in _differing(identity(), run.identity) for each in tried):
            continue
        try:
            inputs_of(trial.in_folder(run.name, run.job.name))
        except InputError:  # it holds a run of another job
            continue
        return run
    return None


def _settled_identity(trial: Trial, inputs: Inputs) -> dict[str, Any]:
    """Returns the identity that the trial's run will have, with the defaults that follow from its data."""
    data = data_of(trial, inputs)
    job = inputs.job.model_copy(update={"train": data.train})
    return inputs.identity | job.with_values("train", packs_per_step=data.training.packs_per_step).identity()


def _reading_data_like(trial: Trial, runs: list[_Run]) -> Trial:
    """Gives a new trial the sweep's values of the `data` keys that it leaves out, so that its figures compare."""
    tried = {key for run in runs for key in run.tried}
    values = {name: value for name, value in runs[0].job.data if f"data.{name}" in runs[0].identity.keys() - tried}
    return replace(trial, job=trial.job.model_copy(update={"data": trial.job.data.with_defaults(**values)}))


def _differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def _overlap(key: str, other: str) -> bool:
    """Returns whether two dotted keys are the same, or one is inside the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def _keys_that_vary(runs: list[_Run], trial: Trial, inputs: Inputs) -> list[str]:
    """Returns the keys whose values, as overrides of this command's job, give each of the runs."""
    keys, identity = list(trial.values), _settled_identity(trial, inputs)
    for run in runs:
        settings = flatten(run.job.model_dump())
        for key in [*run.tried, *_differing(identity, run.identity)]:
            if key in PINNED_KEYS:
                keys += PINNED_KEYS[key]
            elif key in run.tried or key in settings:
                keys.append(key)
    return list(dict.fromkeys(keys))


def _as_trial(run: _Run, sibling: Trial, keys: list[str]) -> Trial:
    """Returns the run as a trial that is published where, and as, this command's are."""
    job = run.job.model_copy(update={name: getattr(sibling.job, name) for name in ("output", "mlflow", "export")})
    trial = Trial({}, job, _setting(run.identity), is_earlier=True).in_folder(run.name, run.job.name)
    return replace(trial, values={key: trial.text_of(key) for key in keys})
