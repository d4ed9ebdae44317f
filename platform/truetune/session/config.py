"""What every worker of a run is told. It imports no torch, since processes that only pass it on unpickle it too."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from truetune.job.base_model import find_model
from truetune.job.schema import Cluster, SamplerSection, Source
from truetune.preflight.lasting_steps import lasting_steps
from truetune.preflight.planning import PlannedRun
from truetune.preflight.reuse import Reuse, find_reuse
from truetune.preflight.run_keys import RunKeys
from truetune.preflight.tasks import RunTasks
from truetune.runs.environment import Environment
from truetune.runs.folder import RunFolder
from truetune.train.config import TrainerConfig
from truetune.train.selection import Criterion


@dataclass(frozen=True)
class SessionConfig:
    trainer: TrainerConfig
    cluster: Cluster  # with its workers and GPUs filled in
    folder: RunFolder
    tasks: RunTasks
    has_val: bool  # if not, a sample of the train rows is measured in its place
    # How many steps the "start" plan and the "val" plan have, if the loss needs the start's log-probabilities.
    start_steps: tuple[int, int] | None = None
    memory_advice: str | None = None  # for when a worker runs out of memory
    cache_environments: Sequence[Environment] = ()  # those that the teacher cache was computed in
    answers_make_the_model: bool = False
    is_mixed: bool = False  # whether the training plan has a mixture or stages
    lasting: frozenset[int] = frozenset()  # the steps whose checkpoints are kept for other runs
    keys: RunKeys = field(default_factory=RunKeys)
    reuse: Reuse | None = None
    sampler: SamplerSection = field(default_factory=SamplerSection)

    def with_keys(self, planned: PlannedRun, last_step: int | None = None) -> "SessionConfig":
        """Adds the run's keys, and what it can reuse up to `last_step`. Any teacher cache must have been filled."""
        keys = RunKeys.of(planned)
        reuse = find_reuse(planned, keys, last_step)
        return replace(self, cache_environments=planned.data.cache_environments, keys=keys, reuse=reuse)

    @staticmethod
    def of(planned: PlannedRun) -> "SessionConfig":
        """Returns the config of a run that has been put on record. It is enough for filling the teacher cache."""
        inputs, job, data = planned.inputs, planned.job, planned.data
        model = replace(inputs.base, trained_tokens=data.trained_tokens)
        if job.model.from_scratch:  # its base is the random weights that `begin_run` has written
            start = find_model(Source(name=str(inputs.folder.start), trust_remote_code=model.trust_remote_code))
            model = replace(
                start, dtype=model.dtype, processor_kwargs=model.processor_kwargs, train_vision=model.train_vision
            )
        memory = planned.memory()
        trainer = TrainerConfig(
            model=model,
            lora=job.lora,
            train=job.train,
            objective_settings=job.objective_settings,
            shard=job.cluster.shard,
            total_steps=data.training.total_steps,
            packs_per_step=data.training.packs_per_step,
            longest=data.longest,
            teacher=inputs.teacher,
            top_k=data.caches["train"].format if data.caches else None,
            task=data.policy_task,
            criterion=Criterion.of(job),
            functions=inputs.functions,
            teacher_ends=data.teacher_ends,
            cache_gib=job.sampler.cache_gib,
            peaks=memory.peaks,
            epoch_steps=data.training.epoch_steps,
            image_caches=data.images.caches if data.images.paths else None,
        )
        start_steps = None
        if data.needs_start_logprobs:
            start_plan, _ = data.plans["start"]
            start_steps = start_plan.total_steps, data.validation.total_steps
        return SessionConfig(
            trainer=trainer,
            cluster=job.cluster,
            folder=inputs.folder,
            tasks=data.tasks,
            has_val="val" in data.indexes,
            start_steps=start_steps,
            memory_advice=memory.advice(),
            answers_make_the_model=job.answers_make_the_model,
            sampler=job.sampler,
            is_mixed=bool(data.training.stages),
            lasting=lasting_steps(job, data.training, planned.info.sizes.trainable),
        )
