"""Finds the files that a job names and checks them against their pins. These checks are quick, and so come first."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from truetune.data.manifest import Manifests, open_manifests
from truetune.errors import InputError, StorageError, require_extra
from truetune.evaluation.episodes.world import World
from truetune.evaluation.scoring.scorers import Scorer, Scorers
from truetune.job.base_model import find_model, folder_pin, hash_model
from truetune.job.model_files import ModelFiles
from truetune.job.named_template import BUILT_IN
from truetune.job.schema import TEACHER, Job, Split
from truetune.job.user_code import UserFunction
from truetune.preflight.heads import check_head, train_labels
from truetune.preflight.judges import find_judge
from truetune.preflight.memo import Memo
from truetune.preflight.model_info import ModelInfo, read_model_info
from truetune.preflight.on_policy import check_server_settings, find_rewards
from truetune.preflight.start_adapter import StartAdapter
from truetune.preflight.tasks import find_scorers
from truetune.runs.departures import refuse_departed
from truetune.runs.folder import RunFolder
from truetune.runs.identity import as_recorded, inherited_keys, refuse_another_job, with_corrections
from truetune.runs.record import RunRecord, earlier_record, read_record
from truetune.runs.sweeps import run_named
from truetune.storage.location import AnyPath, locate


@dataclass(frozen=True)
class Inputs:
    """A job with the files that it names, found and checked against their pins."""

    job: Job
    manifests: dict[Split, Manifests]
    models: dict[str, ModelFiles]  # by their sections
    # Each file's hash by section; not for hub models, whose weights are fetched later.
    model_hashes: dict[str, dict[str, str]]
    identity: dict[str, Any]  # every setting and hash that can change the trained model
    folder: RunFolder
    scorers: Scorers | None  # of eval.metrics
    rewards: Scorers | None
    world: World | None  # the tools and the environment of its episodes
    functions: dict[str, UserFunction]  # the user's functions that the objective calls, by their keys in the job
    adapter: StartAdapter | None
    memo: Memo
    resumes: bool  # whether its run has begun
    # Key=value for each key that the job leaves out, and that takes its run's value instead of the default.
    inherited: list[str]
    sources: Sequence[RunFolder] = ()  # other runs, whose steps this one may reuse

    def reusing(self, sources: Sequence[RunFolder]) -> "Inputs":
        return replace(self, sources=sources)

    def reusing_named(self, run: str | os.PathLike[str] | None) -> "Inputs":
        """Returns the inputs with the run that `--from` names. Once this run has begun, that one may be gone."""
        if run is None:
            return self
        source = run_named(locate(run).absolute())
        if source.path.resolve() == self.folder.path.resolve() or (self.resumes and not source.record.exists()):
            return self
        read_record(source)  # for its refusals
        return self.reusing([source])

    @property
    def base(self) -> ModelFiles:
        """The files of the model that is trained."""
        return self.models["model"]

    @property
    def teacher(self) -> ModelFiles | None:
        return self.models.get(TEACHER)

    def model_info(self) -> ModelInfo:
        """Reads the models' configs and tokenizers. That takes seconds, so it is done only when needed, and once."""
        job = self.job
        info = self.memo.get(
            "info", read_model_info, self.base, job.data.max_seq_len, job.lora, job.model.config, self.teacher
        )
        info = info.for_job(job)
        if not self.world:
            return info
        self.memo.get(
            "episodes", self.world.for_model, info.tokenizer, "model.chat_template", key=(self.base, self.world.pins)
        )
        return replace(info, tokenizer=replace(info.tokenizer, episode_tools=self.world.schemas))

    def earlier(self) -> RunRecord | None:
        """Returns the record of an earlier run of this job in the output folder, or None.

        Raises if the folder holds a run of another job, unless that run's workers never loaded the model. Such a run
        has nothing to lose, so this job replaces it.
        """
        record = earlier_record(self.folder)
        if record and record.began:
            record = with_corrections(record, self.identity | _scorer_pins("eval.metrics", self.scorers))
            refuse_another_job(self.folder, record, self.identity)
        elif record and record.identity != self.identity:
            return None
        return record


def check_inputs(
    job: Job, job_path: AnyPath, memo: Memo | None = None, judge: Scorer | None = None, for_session: bool = False
) -> Inputs:
    """Finds the job's data, models and functions, checks them against their pins, and checks its output folder.

    `judge` replaces the judge that the job names. If the output holds a run in which a Session's caller did something
    that the job doesn't say, the run is refused unless `for_session` is true.
    """
    try:
        inputs = _find_inputs(job, job_path, memo or Memo(), judge)
        record = inputs.earlier()
    except StorageError as error:  # so early, it is the job or the environment that is wrong
        raise InputError(str(error)) from None
    if record and not for_session:
        refuse_departed(inputs.folder, record, "Run that program again, or set another output.")
    return inputs


def _find_inputs(given: Job, job_path: AnyPath, memo: Memo, judge: Scorer | None) -> Inputs:
    """Finds and hashes all that the job names. On a resume, keys that `given` leaves out take the run's values."""
    folder = RunFolder(locate(str(given.output)).absolute())
    record = earlier_record(folder)
    began = record if record and record.began else None
    resumes = began is not None
    job = as_recorded(given, began.job) if began else given
    _check_settings(job, resumes)
    if not judge:
        job, judge = find_judge(job, memo)
    named_files = [(key, pin.path, pin.sha256, pin.stage) for key, pin in job.data.pins.items()]
    manifests = memo.get("manifests", open_manifests, job.data, job_path, key=named_files)
    scorers = find_scorers(job, resumes, judge)
    _check_writable(job, folder)
    job, models = _find_models(job, record, memo)
    hashes = {section: memo.get("hashes", hash_model, base) for section, base in models.items() if not base.revision}
    adapter = StartAdapter.of(job.model.adapter, models["model"]) if job.model.adapter else None
    of_adapter = adapter.job if adapter else None
    if job.classify and not job.classify.labels:
        inherited = of_adapter and of_adapter.classify and of_adapter.classify.labels
        labels = inherited or memo.get("labels", train_labels, manifests["train"], key=manifests["train"].sha256)
        job = job.model_copy(update={"classify": job.classify.with_defaults(labels=labels)})
    check_head(job, models["model"], of_adapter)
    models["model"] = replace(models["model"], head=job.method.head)
    if adapter:
        job = adapter.applied_to(job)
        if began:
            given = adapter.applied_to(given)
        if not began or "model.chat_template" in began.identity:
            models["model"] = adapter.with_its_template(models["model"])
    if began:
        models["model"] = replace(models["model"], peft_targets=began.peft_targets)
    rewards = find_rewards(job, resumes, judge)
    if record and record.replays:
        scorers, rewards = (each and replace(each, is_replay=True) for each in (scorers, rewards))
    episodes = job.method.rollouts and job.method.rollouts.episodes
    world = World.of(episodes, job.scoring, ("grpo.tools", "grpo.env")) if episodes else None
    functions = {key: UserFunction.read(named, key) for key, named in job.method.functions.items()}

    pins = {section: base.revision or folder_pin(hashes[section]) for section, base in models.items()}
    pins |= {f"data.{split}.sha256": each.sha256 for split, each in manifests.items()}
    if adapter:
        pins["model.adapter"] = adapter.pin.pin
    if template := _template_pin(job, models["model"]):
        pins["model.chat_template"] = template
    if job.train.selects:  # otherwise the metrics can't change the model
        pins |= _scorer_pins("eval.metrics", scorers)
    if rewards:
        pins |= _scorer_pins(rewards.keys[0], rewards)
    pins |= {f"{key}.sha256": function.pin for key, function in functions.items()}
    return Inputs(
        job=job,
        manifests=manifests,
        models=models,
        model_hashes=hashes,
        identity=pins | job.identity(),
        folder=folder,
        scorers=scorers,
        rewards=rewards,
        world=world,
        functions=functions,
        adapter=adapter,
        memo=memo,
        resumes=resumes,
        inherited=list(inherited_keys(given, began)) if began else [],
    )


def _check_settings(job: Job, resumes: bool) -> None:
    """Refuses settings that are each valid, but can't work together or here."""
    if job.train.selects and not job.data.val and not resumes:
        raise InputError(
            "train.keep, train.patience and train.best_by choose a step by validation, and the job has no data.val. "
            "Add one, as `truetune data import --val-output` does, or leave them out."
        )
    if job.model.quantize and not job.lora:
        raise InputError("model.quantize: weights in 4 bits can't be trained. Add `lora: {}`, or leave it out.")
    check_server_settings(job)
    if job.kto and job.train.batch_size < 2:
        raise InputError("train.batch_size: KTO gives each prompt another row's answer too, so it must be 2 or more.")
    if job.model.train_vision != "none" and job.cluster.shard:
        raise InputError(
            "model.train_vision: sharded workers must all run a layer equally often, and their packs have different "
            "numbers of images. Set it to none, or set cluster.shard to false."
        )
    for section, source in job.sources.items():
        if source.quantize:
            require_extra("qlora", "bitsandbytes", f"{section}.quantize")


def _check_writable(job: Job, folder: RunFolder) -> None:
    folder.path.check_writable("output")
    if job.data.cache:
        locate(job.data.cache).absolute().check_writable("data.cache")
    if job.cached_teacher:
        locate(str(job.cached_teacher.cache)).absolute().check_writable("distill.cache")


def _find_models(job: Job, record: RunRecord | None, memo: Memo) -> tuple[Job, dict[str, ModelFiles]]:
    """Returns the job with each hub model's revision filled in, and the models' files by their sections."""
    recorded = record.job.sources if record else {}
    models = {}
    for section, source in job.sources.items():
        # An unpinned model stays at the revision that the run started with, wherever the hub has moved.
        if source.revision is None and section in recorded and recorded[section].name == source.name:
            job = job.with_source(section, revision=recorded[section].revision)
        models[section] = memo.get("model", find_model, job.sources[section], section)
        job = job.with_source(section, revision=models[section].revision)
    if TEACHER in models:  # it must cut images as the student does
        models[TEACHER] = replace(models[TEACHER], processor_kwargs=models["model"].processor_kwargs)
    return job, models


def _template_pin(job: Job, base: ModelFiles) -> str | None:
    """Returns the name or the hash of the chat template that replaces the tokenizer's own, or None if none does."""
    if job.model.chat_template in BUILT_IN:  # by name: a later release may reword one that renders the same
        return str(job.model.chat_template)
    return hashlib.sha256(base.chat_template.encode()).hexdigest() if base.chat_template else None


def _scorer_pins(key: str, scorers: Scorers | None) -> dict[str, str]:
    """Returns the hash of each scorer that the user has defined, under the job's `key` and the scorer's name."""
    return {f"{key}.{each.name}": each.pin for each in scorers.each if each.pin} if scorers else {}
