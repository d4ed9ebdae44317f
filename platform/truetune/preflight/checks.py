"""Everything that can be refused before any weights load. `train` and `check` share it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from truetune.data.index import SplitIndex, build_index, refuse_leaks
from truetune.data.manifest import Manifests, open_manifests
from truetune.data.mixture import parts_of
from truetune.data.plan import Plan, training_plan, validation_plan
from truetune.data.rows import PREFERENCE
from truetune.data.teacher_cache import TeacherCache, teacher_cache
from truetune.errors import InputError, ManifestError, StorageError, counted, quote, require_extra
from truetune.evaluation.scoring.scorers import Scorer, Scorers
from truetune.evaluation.task import Task
from truetune.job.base_model import find_model, folder_pin, hash_model
from truetune.job.model_files import ModelFiles
from truetune.job.named_template import BUILT_IN
from truetune.job.schema import TEACHER, Job, Split, Train
from truetune.preflight.advice import quantisation_warnings, rate_warnings
from truetune.preflight.defaults import for_data_size, gpu_pack_tokens, is_for_gpus
from truetune.preflight.judges import find_judge
from truetune.preflight.memo import Memo
from truetune.preflight.model_info import ModelInfo, read_model_info
from truetune.preflight.on_policy import OnPolicyJob, find_rewards
from truetune.preflight.start_adapter import StartAdapter
from truetune.preflight.stop_tokens import teacher_ends, unseen_stops
from truetune.preflight.tasks import RunTasks, choose_tasks, find_scorers
from truetune.preflight.validation_rows import inherited_prompts, unseen_rows
from truetune.runs.folder import RunFolder
from truetune.runs.identity import as_recorded, inherited_keys, refuse_another_job, with_corrections
from truetune.runs.record import RunRecord, earlier_record
from truetune.storage.location import AnyPath, locate
from truetune.train.config import TrainerConfig
from truetune.train.selection import Criterion


@dataclass(frozen=True)
class Inputs:
    """A job with the files that it names, found and checked against their pins."""

    job: Job
    manifests: dict[Split, Manifests]
    models: dict[str, ModelFiles]  # by their sections
    model_hashes: dict[str, dict[str, str]]  # of each file; not for hub models, whose weights are fetched last
    identity: dict[str, Any]
    folder: RunFolder
    scorers: Scorers | None
    rewards: Scorers | None
    adapter: StartAdapter | None
    memo: Memo
    resumes: bool  # whether its run has begun
    inherited: list[str]  # as key=value: what the job leaves out, and takes from its run in place of a default

    @property
    def base(self) -> ModelFiles:
        return self.models["model"]

    @property
    def teacher(self) -> ModelFiles | None:
        return self.models.get(TEACHER)

    def model_info(self) -> ModelInfo:
        job = self.job
        info = self.memo.get(
            "info", read_model_info, self.base, job.data.max_seq_len, job.lora, job.model.config, self.teacher
        )
        return info.for_job(job)

    def earlier(self) -> RunRecord | None:
        """Returns the record of an earlier run of this job in the folder, and refuses another job's.

        A run whose workers never loaded the model has nothing to lose, so a corrected job replaces it.
        """
        record = earlier_record(self.folder)
        if record and record.began:
            record = with_corrections(record, self.identity | _metric_pins(self.scorers))
            refuse_another_job(self.folder, record, self.identity)
        elif record and record.identity != self.identity:
            return None
        return record


@dataclass(frozen=True)
class CheckedData:
    """The data, once every row has passed."""

    train: Train  # with the defaults that follow from the data's size
    indexes: dict[Split, SplitIndex]
    seen_val_rows: int  # left out, since their prompts are in the training data
    inherited_prompts: list[str]  # as the run's record has them
    training: Plan
    validation: Plan
    warnings: list[str]
    notes: list[str]  # of what the run does by itself
    caches: dict[Split, TeacherCache]  # under distill.top_k
    teacher_ends: tuple[int, ...]
    trained_tokens: tuple[int, ...]  # the new ones, and under LoRA any stop token that the base doesn't know as one
    tasks: RunTasks
    has_reference: bool
    policy_task: Task | None  # if the model writes the answers that it trains on

    @property
    def plans(self) -> dict[str, tuple[Plan, Split]]:
        """The plans of training, of validation and of any pass for the reference, each with the split that it reads."""
        return {
            "train": (self.training, "train"),
            **({"reference": (self.training.each_once(), "train")} if self.has_reference else {}),
            "val": (self.validation, "val" if "val" in self.indexes else "train"),
        }

    @property
    def validated(self) -> SplitIndex:
        """The split that validation reads."""
        return self.indexes.get("val") or self.indexes["train"]

    @property
    def longest(self) -> int:
        """The longest example's length, with any answer that the model may write."""
        return max(int(plan.examples.lengths.max()) for plan in (self.training, self.validation))

    @property
    def rejections(self) -> list[str]:
        return [line for index in self.indexes.values() for line in index.rejections]


def check_inputs(job: Job, job_path: AnyPath, memo: Memo | None = None, judge: Scorer | None = None) -> Inputs:
    """Makes the quick checks: of the pins, the models' names and the output. A `judge` replaces the job's."""
    try:
        return _check_inputs(job, job_path, memo or Memo(), judge)
    except StorageError as error:  # so early, it is the job or the environment that is wrong
        raise InputError(str(error)) from None


def _check_inputs(given: Job, job_path: AnyPath, memo: Memo, judge: Scorer | None) -> Inputs:
    folder = RunFolder(locate(str(given.output)).absolute())
    record = earlier_record(folder)
    began = record if record and record.began else None
    job = as_recorded(given, began.job) if began else given
    if job.train.selects and not job.data.val and not began:
        raise InputError(
            "train.keep, train.patience and train.best_by choose a step by validation, and the job has no data.val. "
            "Add one, as `truetune data import --val-output` does, or leave them out."
        )
    if job.model.quantize and not job.lora:
        raise InputError("model.quantize: weights in 4 bits can't be trained. Add `lora: {}`, or leave it out.")
    for section in (section for section, source in job.sources.items() if source.quantize):
        require_extra("qlora", "bitsandbytes", f"{section}.quantize")
    named_files = [(key, pin.path, pin.sha256) for key, pin in job.data.pins.items()]
    if not judge:
        job, judge = find_judge(job, memo)
    manifests, scorers = (
        memo.get("manifests", open_manifests, job.data, job_path, key=named_files),
        find_scorers(job, bool(began), judge),
    )
    folder.path.check_writable("output")
    if job.data.cache:
        locate(job.data.cache).absolute().check_writable("data.cache")
    if job.distill and job.distill.top_k:
        locate(str(job.distill.cache)).absolute().check_writable("distill.cache")
    recorded, models = record.job.sources if record else {}, {}
    for section, source in job.sources.items():
        # An unpinned model stays at the revision that the run started with, wherever the hub has moved.
        if source.revision is None and section in recorded and recorded[section].name == source.name:
            job = job.with_source(section, revision=recorded[section].revision)
        models[section] = memo.get("model", find_model, job.sources[section], section)
        job = job.with_source(section, revision=models[section].revision)
    files = {section: memo.get("hashes", hash_model, base) for section, base in models.items() if not base.revision}
    pins = {section: base.revision or folder_pin(files[section]) for section, base in models.items()}
    pins |= {f"data.{split}.sha256": each.sha256 for split, each in manifests.items()}
    if adapter := (StartAdapter.of(job.model.adapter, models["model"]) if job.model.adapter else None):
        job, pins["model.adapter"] = adapter.applied_to(job), adapter.pin.pin
        if not began or "model.chat_template" in began.identity:
            models["model"] = adapter.with_its_template(models["model"])
    if job.model.chat_template in BUILT_IN:  # a later release may word one otherwise, and it renders the same
        pins["model.chat_template"] = str(job.model.chat_template)
    elif template := models["model"].chat_template:
        pins["model.chat_template"] = hashlib.sha256(template.encode()).hexdigest()
    if scorers and job.train.selects:
        pins |= _metric_pins(scorers)
    if rewards := find_rewards(job, bool(began), judge):
        pins |= {f"grpo.rewards.{each.name}": each.pin for each in rewards.each if each.pin}
    named = pins | job.identity()
    inherited = []
    if began:
        models["model"] = replace(models["model"], peft_targets=began.peft_targets)
        inherited = list(inherited_keys(adapter.applied_to(given) if adapter else given, began))
    inputs = Inputs(
        job, manifests, models, files, named, folder, scorers, rewards, adapter, memo, bool(began), inherited
    )
    inputs.earlier()
    return inputs


def _metric_pins(scorers: Scorers | None) -> dict[str, str]:
    return {f"eval.metrics.{each.name}": each.pin for each in (scorers.each if scorers else ()) if each.pin}


def check_data(inputs: Inputs, info: ModelInfo, tables: Mapping[Split, Iterable[pa.Table]]) -> CheckedData:
    """Makes the checks across rows, and the plans. `tables` are each split's token tables, in file order."""
    job = inputs.job
    indexes = {split: build_index(manifest, tables[split], job.data) for split, manifest in inputs.manifests.items()}
    train, ends = indexes["train"], teacher_ends(info, indexes["train"].kinds)
    warnings, notes = list[str](), list[str]()
    for index in indexes.values():
        _check_preference_rows(job, index)
    _check_router_loss(job, info)
    caches = {
        split: teacher_cache(job.distill, job.train.precision, inputs.identity[TEACHER], info.tokenizer, index, ends)
        for split, index in indexes.items()
        if job.distill and job.distill.top_k
    }
    seen, inherited = 0, list[str]()
    if "val" in indexes:
        refuse_leaks(train, indexes["val"])
        inherited, unknown = inherited_prompts(job, indexes["val"], inputs.earlier(), inputs.memo)
        indexes["val"], seen = unseen_rows(job, indexes["val"], train, inherited)
        warnings += [f"{indexes['val'].manifests}: {each}" for each in unknown]
    if seen:
        whose = "this run's training data, or an earlier one's" if inherited else "the training data"
        notes.append(f"Validation leaves out {counted(seen, 'row')} whose prompt is in {whose}.")
    val = indexes.get("val")
    job = for_data_size(job, sum(part.quota for part in parts_of(train, job.data)))
    for index in indexes.values():
        if index.rejections:
            warnings.append(
                f"{index.manifests}: {len(index.rejections):,} of {len(index.id_hashes):,} rows are over "
                f"data.max_seq_len ({job.data.max_seq_len}) and left out. A run lists them in rejections.jsonl."
            )
        warnings += _check_context(index, info, "model")
        if info.teacher:
            warnings += _check_context(index, info.teacher, "teacher")
    warnings += rate_warnings(job.train.learning_rate)
    held_back, val_parts = (val.examples, parts_of(val, job.data)) if val else (None, ())
    if on_policy := (OnPolicyJob.of(job, info, inputs.rewards) if job.on_policy else None):
        warnings += on_policy.check(indexes.values())
        training = on_policy.training_plan(train.examples, parts_of(train, job.data))
        validation = on_policy.validation_plan(held_back, training, val_parts)
    else:
        pack_tokens = gpu_pack_tokens(info) if is_for_gpus(job, info) else None
        training = training_plan(train.examples, job.train, pack_tokens, parts_of(train, job.data))
        validation = validation_plan(held_back, training, val_parts)
    if job.cluster.most_workers > training.packs_per_step:
        warnings.append(
            f"A step has {training.packs_per_step} packs, so some of the {job.cluster.most_workers} workers will "
            "idle. Raise train.packs_per_step, up to train.batch_size."
        )
    for part in (
        each for each in validation.mixture if not each.count and job.train.best_by == f"val_loss_{each.name}"
    ):
        raise InputError(
            f"train.best_by: every row of {part.name} is overlength or has a training prompt. Name another metric."
        )
    tokens = info.new_tokens
    if unseen := unseen_stops(job, inputs.base, info, train.kinds):
        names = " or ".join(map(quote, unseen))
        fact = f"The chat template ends a turn with {names}, which the base model doesn't stop on."
        if not info.adapted_ends[0]:
            notes.append(f"{fact} So that it learns to, those rows of the embedding and the head are trained too.")
            tokens += tuple(unseen.values())
        elif not inputs.resumes:  # PEFT can't both adapt the embedding and train a row of it
            raise InputError(f"lora.target_modules: {fact} For it to learn to, name its head as well as its embedding.")
    warnings += inputs.adapter.check(job, inputs.base, info, tokens) if inputs.adapter else []
    warnings += quantisation_warnings(job, info)
    if job.export:
        from truetune.export.gguf.writing import check_export  # it imports gguf

        check_export(inputs.base, info.config, job.export.gguf, "export.gguf")
    tasks = choose_tasks(job, inputs.scorers, info, val or train, validation.examples)
    warnings, policy_task = warnings + tasks.warnings, on_policy.task if on_policy else None
    return CheckedData(
        job.train,
        indexes,
        seen,
        inherited,
        training,
        validation,
        warnings,
        notes,
        caches,
        ends,
        tokens,
        tasks,
        job.has_reference,
        policy_task,
    )


def _check_preference_rows(job: Job, index: SplitIndex) -> None:
    """Raises unless the rows are all preference pairs and the job has that section, or neither."""
    if len(misfits := index.examples.rows[(index.examples.rejected > 0) != bool(job.preference)]):
        cause = (
            "has no chosen and rejected answers, which the preference section needs. Remove that section, or make "
            f"{PREFERENCE} rows with `truetune data import --chosen ... --rejected ...`."
            if job.preference
            else "is a preference pair. Add `preference: {loss: dpo}` to the job, and name only manifests of such rows."
        )
        raise ManifestError(f"{index.where(misfits[0])}: the row {cause}")


def _check_router_loss(job: Job, info: ModelInfo) -> None:
    from truetune.losses.objective import objective_class  # these import torch
    from truetune.losses.router import balancing_loss_of, check_takes_router_loss

    if balancing_loss_of(info.module):
        check_takes_router_loss(objective_class(job.objective_settings))


def path_warnings(job: Job, info: ModelInfo, data: CheckedData) -> list[str]:
    """Returns a warning for each model that is known to take a slower path, or raises if the job refuses that."""
    models = {"This model": info, "The teacher": info.teacher}
    obstacles = {who: model.obstacle(data.longest) for who, model in models.items() if model}
    return [each.warning(who, job.train.require_fast_path) for who, each in obstacles.items() if each]


def trainer_config(inputs: Inputs, job: Job, data: CheckedData) -> TrainerConfig:
    """`job` has its defaults settled."""
    plan, longest = data.training, data.longest
    settings = job.lora, job.train, job.objective_settings, job.cluster.shard
    top_k = data.caches["train"].format if data.caches else None
    model = replace(inputs.base, trained_tokens=data.trained_tokens)
    sizes = plan.total_steps, plan.packs_per_step, longest
    return TrainerConfig(
        model,
        *settings,
        *sizes,
        inputs.teacher,
        top_k,
        task=data.policy_task,
        criterion=Criterion.of(job),
        teacher_ends=data.teacher_ends,
    )


def _check_context(index: SplitIndex, info: ModelInfo, who: str) -> list[str]:
    position = int(index.examples.lengths.argmax())
    length = index.examples.lengths[position]
    if info.context is None or length - 1 <= info.context:  # the last token isn't fed in
        return []
    message = (
        f"{index.where(index.examples.rows[position])}: the row is {length:,} tokens, "
        f"but the {who} was made for {info.context:,}. Set data.max_seq_len to that, and data.overlength to exclude."
    )
    if info.extrapolates:
        return [message]
    raise ManifestError(message)
