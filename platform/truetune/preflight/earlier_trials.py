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
    """The run that an earlier command began for some trial, as its record describes it."""

    name: str  # the name of its folder
    job: Job
    identity: dict[str, Any]  # including the defaults that it took
    tried: list[str]  # the keys that its own grid tried


def place_trials(grid: Sequence[Trial], inputs_of: Callable[[Trial], Inputs]) -> tuple[list[Trial], list[Trial]]:
    """Matches the grid's trials with the runs in the sweep's folder. Returns them, and the earlier trials to rank too.

    A trial of the grid is given the folder of an earlier run of the same job, if there is one, so that it resumes.

    The earlier trials are the other runs that finished. A run that diverged is among them if its setting is ranked,
    since it counts against that setting. A setting is a group of trials that differ only in their seed.
    """
    if not (runs := _runs_beside(grid[0])):
        return list(grid), []
    own_names = {trial.folder_name for trial in grid}
    others = {run.name: run for run in runs if run.name not in own_names}
    begun = {run.name for run in runs}
    placed = []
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
    """Returns a text that is equal for runs that differ only in their seed.

    train.packs_per_step is left out too, since with a mixture or shared prefixes its default can depend on the seed.
    """
    shared = {key: value for key, value in identity.items() if key not in (SEED, "train.packs_per_step")}
    return json.dumps(shared, sort_keys=True)


def _each_seed_once(trials: list[Trial]) -> list[Trial]:
    """Returns the trials with their settings numbered, so that no setting has the same seed twice.

    Two trials have the same setting and seed if they differ only in a key that can't change the model, such as
    cluster.workers.
    """
    counts = Counter[tuple[str, int]]()
    parted = []
    for trial in trials:
        key = trial.setting, trial.job.train.seed
        counts[key] += 1
        parted.append(replace(trial, setting=f"{trial.setting} {counts[key]}"))
    return parted


def _with_settings(grid: list[Trial], runs: dict[str, _Run], inputs_of: Callable[[Trial], Inputs]) -> list[Trial]:
    """Returns the trials with `setting` taken from their identities, so that it matches earlier runs of other seeds.

    If another seed of a new trial has begun, the new trial takes the keys that the job leaves out from that run, since
    the defaults may have changed since.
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
    """Returns the runs that have begun in the folder that holds this trial's."""
    runs = []
    parent = locate(str(trial.job.output)).parent
    for name in sorted(path.name for path in parent.glob("*")):
        folder = RunFolder(parent / name)
        if folder.record.is_file() and (record := read_record(folder)).began:
            tried = list(record.sweep.overrides) if record.sweep else []
            runs.append(_Run(name, recorded_job(record), record.identity | record.job.identity(), tried))
    return runs


def _run_of(trial: Trial, runs: Iterable[_Run], inputs_of: Callable[[Trial], Inputs]) -> _Run | None:
    """Returns the run of the same job as this trial, or None. Its folder may have another name, as 1e-3 for 0.001."""
    identity = cache(lambda: _settled_identity(trial, inputs_of(trial)))
    for run in runs:
        # A job that resumes takes the keys that it leaves out from the run, so those may differ. But a key that either
        # grid tried has to match.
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
    """Returns a new trial with the `data` keys that it leaves out set as in the earlier runs, so that they compare."""
    tried = {key for run in runs for key in run.tried}
    values = {name: value for name, value in runs[0].job.data if f"data.{name}" in runs[0].identity.keys() - tried}
    return replace(trial, job=trial.job.model_copy(update={"data": trial.job.data.with_defaults(**values)}))


def _differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def _overlap(key: str, other: str) -> bool:
    """Returns whether two dotted keys are the same, or one is inside the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def _keys_that_vary(runs: list[_Run], trial: Trial, inputs: Inputs) -> list[str]:
    """Returns the keys that have to be overridden in this command's job to get each of the earlier runs."""
    keys = list(trial.values)
    identity = _settled_identity(trial, inputs)
    for run in runs:
        settings = flatten(run.job.model_dump())
        for key in [*run.tried, *_differing(identity, run.identity)]:
            if key in PINNED_KEYS:
                keys += PINNED_KEYS[key]
            elif key in run.tried or key in settings:
                keys.append(key)
    return list(dict.fromkeys(keys))


def _as_trial(run: _Run, sibling: Trial, keys: list[str]) -> Trial:
    """Returns an earlier run as a trial, labelled by `keys`, with the `mlflow` and `export` sections of `sibling`."""
    job = run.job.model_copy(update={name: getattr(sibling.job, name) for name in ("output", "mlflow", "export")})
    trial = Trial({}, job, _setting(run.identity), is_earlier=True).in_folder(run.name, run.job.name)
    return replace(trial, values={key: trial.text_of(key) for key in keys})
