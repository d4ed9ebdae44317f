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
    """Raises unless `train.best_by` has one definition in all trials, and is taken over the same tokens."""
    first, inputs = trials[0], inputs_of(trials[0])
    definition, reading, scored = _definition(inputs), _reading(inputs), None
    readings = [reading]  # those that are known to score what the first does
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
    metric = inputs.job.train.best_by.removeprefix("val_")
    return inputs.scorers is not None and metric in (*inputs.scorers.names, UNSTOPPED)


def _definition(inputs: Inputs) -> Settings:
    """Returns the settings that define the figure: with another value of any, the same model would score otherwise."""
    job, metric = inputs.job, Criterion.of(inputs.job).metric.removeprefix("val_")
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
    """Returns the rows that a task metric scores, or a hash of the validation examples and their token counts."""
    data = data_of(trial, inputs)
    if _ranks_by_task(inputs):
        return [question.id for question in data.tasks.questions]
    examples = data.validation.examples
    return hashlib.sha256(examples.rows.tobytes() + examples.supervised.tobytes()).digest()


def _differing(one: Settings, other: Settings) -> list[str]:
    """Returns the job's keys whose settings differ, first those that both have."""
    keys = sorted(one | other, key=lambda key: key not in one or key not in other)
    keys = [key for key in keys if one.get(key) != other.get(key)]
    return [KEYS_OF_PINS.get(key, key.removesuffix(".sha256")) for key in keys]


def _refusal(trials: Sequence[Trial], trial: Trial, keys: list[str], fix: str) -> InputError:
    first = trials[0]
    values = ", ".join(f"{key} ({quote(first.text_of(key))} and {quote(trial.text_of(key))})" for key in keys)
    other = f"the earlier trial {trial.job.output}" if trial.is_earlier else trial.label
    return InputError(
        f"--try: {first.label} and {other} can't be ranked by {Criterion.of(first.job).metric}, which measures "
        f"different things in them. They differ in {values}. {'Set another output' if trial.is_earlier else fix}."
    )
