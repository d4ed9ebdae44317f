"""From checked inputs to all that the workers need: tokens, plans, a sized job and the base's weights."""

from dataclasses import dataclass

from truetune.errors import InputError
from truetune.job.base_model import fetch_weights
from truetune.job.schema import Job
from truetune.launch import on_existing_cluster
from truetune.launch.assignment import Assignment
from truetune.launch.cluster import shortage, size_workers
from truetune.launch.datasets import Delivery, tokenise_manifest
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
    tokens = {split: tokenise_manifest(manifest, outline.encoder) for split, manifest in inputs.manifests.items()}
    data = examine(inputs, outline, {split: each.index_tables() for split, each in tokens.items()})
    for warning in data.warnings:
        display.warn(warning)
    job = _sized(inputs.job, data.training.packs_per_step, display)
    fetch_weights(inputs.base)
    display.event(
        "config",
        total_parameters=outline.total_parameters,
        trainable_parameters=outline.trainable_parameters,
        examples=len(data.training.examples),
        total_steps=data.training.total_steps,
        tokens_per_step=data.training.tokens_per_step,
    )
    deliveries = {
        "train": Delivery.of(data.training, tokens["train"]),
        "val": Delivery.of(data.validation, tokens.get("val", tokens["train"])),
    }
    assignment = Assignment(job, inputs.base, inputs.folder, deliveries["train"].plan, data.longest, open_mailbox())
    return Prepared(data, assignment, deliveries)


def _sized(job: Job, packs_per_step: int, display: Display) -> Job:
    cluster = size_workers(job.cluster, packs_per_step)
    if lacking := shortage(cluster):
        if not on_existing_cluster():
            raise InputError(f"cluster: {lacking}")
        display.warn(f"{lacking} Waiting for the cluster to grow.")
    return job.with_values("train", packs_per_step=packs_per_step).model_copy(update={"cluster": cluster})
