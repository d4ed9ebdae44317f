"""Turns checked inputs into all that the workers need: tokens, plans and their config."""

from dataclasses import dataclass

from truetune.data.tokenize.cache import TokenCache
from truetune.errors import InputError
from truetune.job.schema import Job, Split
from truetune.launch import on_existing_cluster
from truetune.launch.cluster.capacity import size_workers
from truetune.launch.coordinator import Coordinator, on_this_node
from truetune.launch.datasets import PlanDataset, TokenisedSplit, tokenise_manifests
from truetune.launch.worker.config import WorkerConfig
from truetune.model.device import cpu_bf16_obstacle
from truetune.preflight.checks import CheckedData, Inputs, check_data, path_warnings, trainer_config
from truetune.preflight.defaults import settle_defaults, small_pack_warnings
from truetune.preflight.memory import MemoryEstimate
from truetune.preflight.model_info import ModelInfo
from truetune.session.display import Display


@dataclass(frozen=True)
class Prepared:
    job: Job  # with all that it left out filled in
    data: CheckedData
    config: WorkerConfig
    plan_datasets: dict[str, PlanDataset]


def check_on_ray(
    inputs: Inputs, info: ModelInfo, display: Display, runs: int = 1
) -> tuple[Job, CheckedData, dict[Split, TokenisedSplit]]:
    """Tokenises, and makes the last checks. Returns the job with its defaults, for a cluster that `runs` share."""
    cache = TokenCache.of(info.tokenizer, inputs.job.data.cache)
    tokens = {
        split: inputs.memo.get(
            "tokens", tokenise_manifests, each, cache, key=(split, str(each), each.sha256, cache.key)
        )
        for split, each in inputs.manifests.items()
    }
    data = check_data(inputs, info, {split: each.index_tables() for split, each in tokens.items()})
    path_warnings(inputs.job, info, data)  # for its refusal: the workers will warn
    job = settle_defaults(inputs.job, info, data)
    job = job.model_copy(
        update={"cluster": size_workers(job.cluster, data.training.packs_per_step, display.warn, runs)}
    )
    is_here = not (job.cluster.gpus_per_worker or on_existing_cluster())
    if is_here and job.train.precision == "bf16-cpu" and (obstacle := cpu_bf16_obstacle()):
        raise InputError(obstacle)
    on_gpus = small_pack_warnings(inputs.job, info, data.training) if job.cluster.gpus_per_worker else []
    for warning in (*data.warnings, *on_gpus):
        display.warn(warning)
    for note in data.notes:
        display.say(note)
    return job, data, tokens


def prepare(inputs: Inputs, info: ModelInfo, display: Display, runs: int = 1) -> Prepared:
    """Tokenises and checks the data on Ray, and returns all that the workers need to train."""
    job, data, tokens = check_on_ray(inputs, info, display, runs)
    display.event(
        "config",
        total_parameters=info.sizes.total - info.sizes.carried,
        trainable_parameters=info.sizes.trainable,
        examples=len(data.training.examples),
        task_metrics=["reward_accuracy"] * bool(job.preference) + (inputs.scorers.names if inputs.scorers else []),
        total_steps=data.training.total_steps,
        tokens_per_step=data.training.tokens_per_step,
        on_policy=bool(job.on_policy),
    )
    plan_datasets = {
        name: PlanDataset.of(plan, tokens[split].tables(), data.caches.get(split))
        for name, (plan, split) in data.plans.items()
    }
    trainer, advice = trainer_config(inputs, job, data), MemoryEstimate.of(job, info, data).advice()
    steps = (data.plans["reference"][0].total_steps, data.validation.total_steps) if data.has_reference else None
    config = WorkerConfig(
        trainer, job.cluster, inputs.folder, on_this_node(Coordinator), data.tasks, "val" in data.indexes, steps, advice
    )
    return Prepared(job, data, config, plan_datasets)
