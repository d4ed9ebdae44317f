"""Refuses a sweep whose trials' figures measure different things, since their ranking would mean nothing."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from truetune.errors import InputError, quote
from truetune.evaluation.task import UNSTOPPED
from truetune.job.grid import Trial, blaming
from truetune.job.schema import TEACHER
from truetune.preflight.checked_data import CheckedData
from truetune.preflight.data_checks import check_data
from truetune.preflight.inputs import Inputs
from truetune.preflight.planning import tokenise_here
from truetune.train.selection import Criterion

Settings = dict[str, Any]  # a part of a run's identity
KEYS_OF_PINS = {"model": "model.name", TEACHER: f"{TEACHER}.name"}
RANK_BY_A_TASK = "Rank by a task metric, such as eval.metrics=chrf train.best_by=val_chrf"


def require_comparable(trials: Sequence[Trial], inputs_of: Callable[[Trial], Inputs]) -> None:
    """Raises InputError unless `train.best_by` means the same in all trials, and is measured on the same data."""
    first = trials[0]
    inputs = inputs_of(first)
    definition = _definition(inputs)
    reading = _reading(inputs)
    scored = None  # what the first trial scores; finding that takes tokenising, so it is done only if needed
    readings = [reading]  # the data settings that are known to score the same as the first trial's
    for trial in trials[1:]:
        other = inputs_of(trial)
        if keys := _differing(definition, _definition(other)):
            is_any_metric = keys[0].startswith(("train.best_by", "data.val", "eval."))
            raise _refusal(trials, trial, keys[:1], "Give it one value" if is_any_metric else RANK_BY_A_TASK)
        if _reading(other) in readings:
            continue
        scored = scored or _scored(first, inputs)
        if _scored(trial, other) != scored:
            fix = "Keep the same validation rows in every trial" if _ranks_by_task(inputs) else RANK_BY_A_TASK
            raise _refusal(trials, trial, _differing(reading, _reading(other)), fix)
        readings.append(_reading(other))


def _ranks_by_task(inputs: Inputs) -> bool:
    """Returns whether train.best_by is a score of the model's answers, as opposed to a loss."""
    metric = inputs.job.train.best_by.removeprefix("val_")
    return inputs.scorers is not None and metric in (*inputs.scorers.names, UNSTOPPED)


def _definition(inputs: Inputs) -> Settings:
    """Returns the settings that define the ranking metric: changing any would change the same model's score."""
    job = inputs.job
    metric = Criterion.of(job).metric.removeprefix("val_")
    keys = ["train.best_by", "train.best_by.better", "data.val.sha256"]
    of_objective: Settings = {}
    if _ranks_by_task(inputs):
        keys += ["eval.answer", "eval.rows", "eval.max_new_tokens", f"eval.metrics.{metric}"]
    elif section := job.objective_settings:
        of_objective = section.definition_of(metric, inputs.identity, f"{job.objective_key}.")
    definition = {key: inputs.identity.get(key) for key in keys} | of_objective
    if metric == job.method.headline:
        definition["train.best_by"] = "val_loss"  # the default, which stands for a method's headline
    return definition


def _reading(inputs: Inputs) -> Settings:
    """Returns the settings that may change which validation rows are scored, or their tokens."""
    prefixes = "data.", "model.chat_template", "model.new_tokens"
    return {key: value for key, value in inputs.identity.items() if key == "model" or key.startswith(prefixes)}


def data_of(trial: Trial, inputs: Inputs) -> CheckedData:
    """Tokenises and checks a trial's data in this process. The tokens are cached for its run."""
    with blaming(trial):
        return check_data(inputs, inputs.model_info(), tokenise_here(inputs))


def _scored(trial: Trial, inputs: Inputs) -> object:
    """Returns a value that is equal for two trials only if their ranking metric is measured on the same data.

    For a task metric it is the rows' ids. For a loss it is a hash of the examples' positions and token counts.
    """
    data = data_of(trial, inputs)
    if _ranks_by_task(inputs):
        return [question.id for question in data.tasks.questions]
    examples = data.validation.examples
    return hashlib.sha256(examples.rows.tobytes() + examples.supervised.tobytes()).digest()


def _differing(one: Settings, other: Settings) -> list[str]:
    """Returns the job's keys whose values differ. Keys that both settings have come first."""
    keys = sorted(one | other, key=lambda key: key not in one or key not in other)
    keys = [key for key in keys if one.get(key) != other.get(key)]
    return [KEYS_OF_PINS.get(key, key.removesuffix(".sha256")) for key in keys]


def _refusal(trials: Sequence[Trial], trial: Trial, keys: list[str], fix: str) -> InputError:
    """Returns the error for a trial that can't be compared with the first, because they differ in `keys`."""
    first = trials[0]
    values = ", ".join(f"{key} ({quote(first.text_of(key))} and {quote(trial.text_of(key))})" for key in keys)
    other = f"the earlier trial {trial.job.output}" if trial.is_earlier else trial.label
    return InputError(
        f"--try: {first.label} and {other} can't be ranked by {Criterion.of(first.job).metric}, which measures "
        f"different things in them. They differ in {values}. {'Set another output' if trial.is_earlier else fix}."
    )
