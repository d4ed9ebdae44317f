"""What the driver writes into a run folder as a run starts and as it finishes."""

from collections.abc import Sequence
from typing import Any

from truetune.data.index import prompts_by_id
from truetune.data.plan import Plan
from truetune.data.prompting import PROMPTING
from truetune.errors import InputError
from truetune.job.base_model import hash_model
from truetune.job.hashes import hash_files, mismatches
from truetune.job.model_files import SMALL_FILES, WEIGHT_FILES
from truetune.job.named_template import BUILT_IN
from truetune.job.schema import Job
from truetune.preflight.checked_data import CheckedData
from truetune.preflight.defaults import left_open
from truetune.preflight.inputs import Inputs
from truetune.preflight.model_info import ModelInfo
from truetune.preflight.prompting import prompting_of
from truetune.runs.folder import RunFolder, write_json
from truetune.runs.record import Pins, RunRecord, pin_name, read_record, write_record
from truetune.runs.results.answers import before_and_after, task_results
from truetune.runs.results.card import CARD, card
from truetune.runs.results.row_losses import loss_results
from truetune.runs.results.summary import Metrics, summarise
from truetune.runs.results.suspects import outliers
from truetune.runs.results.trend import is_still_improving
from truetune.runs.results.verdict import is_dead, result_warnings
from truetune.storage.location import locate
from truetune.train.schedule import Schedule


def record_start(inputs: Inputs, job: Job, info: ModelInfo, data: CheckedData) -> None:
    """Writes run.json, rejections.jsonl and any adapter to start from. `job` must have its defaults filled in."""
    from truetune.model.weights.architecture import auto_class  # it imports torch

    earlier = inputs.earlier()
    found: dict[str, Any] = {
        "job": job,
        "pins": _pins(inputs, data, earlier),
        "prompting": prompting_of(job, data.indexes["train"], info.tokenizer),
        "kinds": data.indexes["train"].kinds,
        "auto_class": auto_class(info.config).__name__,
        "appends_eos": info.tokenizer.appends_eos,
        "used": _used(job, info, data.training),
        "warnings": data.warnings,
        "left_open": earlier.left_open if earlier and earlier.began else left_open(inputs.job),
        "inherited_prompts": data.inherited_prompts,
    }
    write_record(inputs.folder, earlier or RunRecord(identity=inputs.identity, **found), **found)
    if inputs.adapter:  # where every node can read it
        inputs.folder.start_adapter.write_atomically(inputs.adapter.weights)
    inputs.folder.rejections.write_atomically("".join(f"{line}\n" for line in data.rejections).encode())


def _pins(inputs: Inputs, data: CheckedData, earlier: RunRecord | None) -> Pins:
    """Returns the hashes of all that the run reads. Raises if a model's file has changed since the run began."""
    pins: dict[str, Any] = {
        pin_name(key): {
            "path": index.manifests.each[place].path,
            "file": str(index.manifests.each[place].file),
            "sha256": index.manifests.each[place].sha256,
            "examples": index.counts[place],
        }
        for index in data.indexes.values()
        for key, place in index.manifests.places.items()
    }
    template = inputs.job.model.chat_template
    if template and template not in BUILT_IN and locate(template).exists():
        pins["chat_template"] = {"file": str(locate(template).resolve())}
    for scorers in filter(None, (inputs.scorers, inputs.rewards)):
        for scorer in scorers.each:
            if scorer.file:
                pin = {"file": str(locate(str(scorer.file)).resolve()), "sha256": scorer.pin}
                pins.setdefault("scorers", {})[f"{scorer.file}:{scorer.name}"] = pin
    pins["functions"] = {
        key: {"file": str(locate(function.file).resolve()), "sha256": function.pin}
        for key, function in inputs.functions.items()
    }
    pins["adapter"] = inputs.adapter and inputs.adapter.pin
    for section, base in inputs.models.items():
        files = inputs.model_hashes.get(section) or inputs.memo.get("hashes", hash_model, base)
        then = earlier.pins.models[section].files if earlier and earlier.began else {}
        if changed := [name for name, sha256 in then.items() if files.get(name) != sha256]:
            raise InputError(
                f"{base.folder / changed[0]}: has changed since the run began. Delete it, to fetch it again."
            )
        pins[section] = {"name": base.name, "pin": inputs.identity[section], "files": files}
    for split, cache in data.caches.items():
        pins[pin_name(next(iter(inputs.job.data.splits[split])))]["teacher_cache"] = str(cache.folder)
    return Pins.model_validate(pins)


def _used(job: Job, info: ModelInfo, plan: Plan) -> dict[str, float]:
    """Returns the warm-up and the epochs that the run really takes, and its numbers of steps and parameters."""
    epochs: float = job.train.epochs
    if job.train.max_steps is not None:
        epochs = float(f"{plan.epochs:.3g}")
    schedule = Schedule(job.train, plan.total_steps, plan.epoch_steps)
    decay = {} if schedule.decay_start is None else {"train.decay_steps": plan.total_steps - schedule.decay_start}
    return {
        **decay,
        "train.warmup_steps": schedule.warmup_steps,
        "train.epochs": epochs,
        "total_steps": plan.total_steps,
        "total_parameters": info.sizes.total,
        "trainable_parameters": info.sizes.trainable,
    }


def write_start(inputs: Inputs, config: Any) -> None:
    """Writes a from-scratch run's random weights, unless its folder has them already."""
    from truetune.export.random_start import save_start

    folder, record = inputs.folder, read_record(inputs.folder)
    if not record.start or mismatches(folder.start, record.start):
        with folder.start.new_folder() as draft:
            save_start(config, inputs.base, inputs.job.train.seed, draft)
            files = hash_files(draft, SMALL_FILES + WEIGHT_FILES)
        write_record(folder, record, start=files)


def record_finish(folder: RunFolder, info: ModelInfo, data: CheckedData, history: Sequence[Metrics]) -> list[str]:
    """Writes the model cards, the outputs' hashes and summary.json, and returns warnings about the result.

    summary.json is written last, since it marks the run as finished.
    """
    record = read_record(folder)
    has_val = "val" in data.indexes
    summary = summarise(history, has_val, len(data.validation.examples), is_quantised=info.sizes.is_quantised)
    scoring = record.job.eval
    summary["eval"] = (
        task_results(before_and_after(folder, summary["kept_step"]), scoring.directions) if scoring else None
    )
    summary["stopped_early"] = summary["total_steps"] < data.training.total_steps
    summary |= {"loss_change": None} | loss_results(folder, summary["kept_step"], prompts_by_id(data.validated))
    summary["suspects"] = 0 if record.job.method.rollouts else len(outliers(folder, summary["kept_step"]))
    summary["saved_in_fp32"] = record.saved_in_fp32
    summary["seen_val_rows"] = data.seen_val_rows
    summary["still_improving"] = has_val and is_still_improving(folder, history, summary, record.job.method)
    summary["diverged"] = is_dead(summary, record.job.method, info.sizes.vocabulary)
    summary["loss_improved"] &= not summary["diverged"]
    made = [path for path in (folder.adapter, folder.model) if path.exists()]
    warnings = list(result_warnings(summary, record.job))
    for path in made:
        (path / PROMPTING).write_atomically(record.prompting.to_json().encode())
        (path / CARD).write_atomically(card(record, summary, path == folder.adapter).encode())
    outputs = {path.name: hash_files(path) for path in made}
    write_record(folder, record, outputs=outputs, warnings=[*data.warnings, *warnings])
    write_json(folder.summary, summary)
    return warnings


def record_tracking(inputs: Inputs) -> None:
    """Updates the `mlflow` and `export` sections in run.json. No other section may change once a run has finished."""
    record = inputs.earlier() or read_record(inputs.folder)
    job = record.job.model_copy(update={"mlflow": inputs.job.mlflow, "export": inputs.job.export})
    if job.model_dump() != record.job.model_dump():
        write_record(inputs.folder, record, job=job)
