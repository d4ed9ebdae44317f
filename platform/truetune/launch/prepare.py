"""From checked inputs to all that the workers need: tokens, plans and a sized job."""

from dataclasses import dataclass

from truetune.data.tokenize.cache import TokenCache
from truetune.job.schema import Split
from truetune.launch.cluster.capacity import size_workers
from truetune.launch.coordinator import start_coordinator
from truetune.launch.datasets import PlanDataset, tokenise_manifests
from truetune.launch.display import Display
from truetune.launch.worker.config import WorkerConfig
from truetune.preflight.checks import Examined, Inputs, examine
from truetune.preflight.model_info import ModelInfo
from truetune.preflight.samples import choose_samples


@dataclass(frozen=True)
class Prepared:
    data: Examined
    config: WorkerConfig
    plan_datasets: dict[str, PlanDataset]


def prepare(inputs: Inputs, info: ModelInfo, display: Display) -> Prepared:
    cache = TokenCache.of(info.tokenizer, inputs.job.data.cache)
    tokens = {split: tokenise_manifests(manifests, cache) for split, manifests in inputs.manifests.items()}
    data = examine(inputs, info, {split: each.index_tables() for split, each in tokens.items()})
    if reused := sum(each.reused for each in tokens.values()):
        rows = sum(len(index.line_starts) for index in data.indexes.values())
        display.say(f"Reused the tokens of {reused:,} of {rows:,} rows.")
    for warning in data.warnings:
        display.warn(warning)
    packs = data.training.packs_per_step
    job = inputs.job.with_values("train", packs_per_step=packs)
    job = job.model_copy(update={"cluster": size_workers(job.cluster, packs)})
    display.event(
        "config",
        total_parameters=info.sizes.total,
        trainable_parameters=info.sizes.trainable,
        examples=len(data.training.examples),
        total_steps=data.training.total_steps,
        tokens_per_step=data.training.tokens_per_step,
    )
    validates_on: Split = "val" if "val" in tokens else "train"
    plan_datasets = {
        "train": PlanDataset.of(data.training, tokens["train"], data.caches.get("train")),
        "val": PlanDataset.of(data.validation, tokens[validates_on], data.caches.get(validates_on)),
    }
    lessons = data.caches["train"].format if data.caches else None
    index, examples = data.indexes[validates_on], data.validation.examples
    samples = choose_samples(index, examples, info.tokenizer, job.train.samples, info.context)
    plan, coordinator = plan_datasets["train"].plan, start_coordinator()
    config = WorkerConfig(
        job, inputs.base, inputs.folder, plan, data.longest, coordinator, inputs.teacher, lessons, samples
    )
    return Prepared(data, config, plan_datasets)
