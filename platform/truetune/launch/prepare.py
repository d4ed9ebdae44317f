"""From checked inputs to all that the workers need: tokens, plans and a sized job."""

from dataclasses import dataclass

from truetune.data.samples import choose_samples
from truetune.data.token_cache import TokenCache
from truetune.job.schema import Split
from truetune.launch.assignment import Assignment
from truetune.launch.capacity import size_workers
from truetune.launch.datasets import Delivery, tokenise_manifests
from truetune.launch.display import Display
from truetune.launch.mailbox import open_mailbox
from truetune.runs.checks import Examined, Inputs, examine
from truetune.runs.outline import Outline


@dataclass(frozen=True)
class Prepared:
    data: Examined
    assignment: Assignment
    deliveries: dict[str, Delivery]


def prepare(inputs: Inputs, outline: Outline, display: Display) -> Prepared:
    cache = TokenCache.of(outline.encoder, inputs.job.data.cache)
    tokens = {split: tokenise_manifests(manifests, cache) for split, manifests in inputs.manifests.items()}
    data = examine(inputs, outline, {split: each.index_tables() for split, each in tokens.items()})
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
        total_parameters=outline.sizes.total,
        trainable_parameters=outline.sizes.trainable,
        examples=len(data.training.examples),
        total_steps=data.training.total_steps,
        tokens_per_step=data.training.tokens_per_step,
    )
    validates_on: Split = "val" if "val" in tokens else "train"
    deliveries = {
        "train": Delivery.of(data.training, tokens["train"], data.caches.get("train")),
        "val": Delivery.of(data.validation, tokens[validates_on], data.caches.get(validates_on)),
    }
    lessons = data.caches["train"].format if data.caches else None
    index, examples = data.indexes[validates_on], data.validation.examples
    samples = choose_samples(index, examples, outline.encoder, job.train.samples, outline.context)
    plan, mailbox = deliveries["train"].plan, open_mailbox()
    assignment = Assignment(
        job, inputs.base, inputs.folder, plan, data.longest, mailbox, inputs.teacher, lessons, samples
    )
    return Prepared(data, assignment, deliveries)
