"""The defaults that follow from a job's model and its data. None follows from the machine that the job lands on."""

import math

from truetune.data.plan import Plan, computed_share, training_plan
from truetune.job.schema import Job, flatten
from truetune.preflight.checked_data import CheckedData
from truetune.preflight.model_info import ModelInfo

GPU_WEIGHTS = 10**9  # a model of this size is taken to be for GPUs, unless its job says otherwise
ENOUGH_STEPS = 100  # with fewer steps in an epoch, the data counts as small
MOST_EPOCHS = 3  # by default, for small data
SMALL_DATA_RATE = 1e-3  # LoRA's default learning rate for small data
FROM_DATA = {"classify": ("labels",), "kto": ("good_weight", "bad_weight")}  # keys that the rows decide together
MOST_GOOD = 4 / 3  # for each bad answer: up to here, KTO's authors leave both weights at 1


def for_data_size(job: Job, examples: int) -> Job:
    """Returns the job with defaults for small data, if an epoch has few steps: more epochs, and a higher LoRA rate.

    `examples` is the size of the first epoch. Values that the job sets are kept. A job that learns from preferences
    or from its own answers is returned unchanged.
    """
    steps = math.ceil(examples / job.train.batch_size)
    if job.method.rows != "targets" or max(steps, job.train.max_steps or 0) >= ENOUGH_STEPS:
        return job
    train = job.train.with_defaults(learning_rate=SMALL_DATA_RATE) if job.lora else job.train
    if not job.train.max_steps:
        train = train.with_defaults(epochs=min(MOST_EPOCHS, math.ceil(ENOUGH_STEPS / steps)))
    return job.model_copy(update={"train": train})


def is_for_gpus(job: Job, info: ModelInfo) -> bool:
    """Returns whether to use the defaults for GPUs: the job asks for GPUs, or doesn't say and the model is large."""
    gpus = job.cluster.gpus_per_worker
    return info.sizes.total >= GPU_WEIGHTS if gpus is None else bool(gpus)


def gpu_pack_tokens(info: ModelInfo) -> int:
    """Returns how many tokens a pack should have at most on a GPU, which is one micro-batch's worth."""
    from truetune.model.forward.packed import micro_batch_tokens  # it imports torch

    return micro_batch_tokens("cuda", True, info.sizes)


def small_pack_warnings(job: Job, info: ModelInfo, plan: Plan) -> list[str]:
    """Returns a warning if the job's default packs were sized for CPUs. It is for a job that runs on GPUs."""
    packs = training_plan(plan.examples, job.train, gpu_pack_tokens(info), plan.stages, plan.slots).packs_per_step
    if packs >= plan.packs_per_step or job.method.rollouts:
        return []
    computed = plan.tokens_per_step * computed_share(plan.sampled_batches(), plan.packs_per_step)
    return [
        f"Packs of about {computed / plan.packs_per_step:,.0f} tokens leave a GPU partly idle. They were "
        f"sized for CPUs, since the job doesn't ask for GPUs. With cluster.gpus_per_worker=1 a step has {packs}."
    ]


def left_open(job: Job) -> list[str]:
    """Returns the keys that a job leaves out, and whose values then follow from its data or its cluster."""
    unset = [f"train.{name}" for name in ("epochs", "learning_rate") if name not in job.train.model_fields_set]
    for section in filter(lambda name: getattr(job, name), FROM_DATA):
        if not getattr(job, section).model_fields_set & set(FROM_DATA[section]):
            unset += [f"{section}.{name}" for name in FROM_DATA[section]]
    values = flatten(job.model_dump(include={"train", "cluster"}))
    return unset + [
        key for key in ("train.packs_per_step", "cluster.workers", "cluster.gpus_per_worker") if values[key] is None
    ]


def balancing_weights(good: int, bad: int) -> dict[str, float]:
    """Returns KTO's weights for so many good and bad answers: the rarer kind counts as much as the other in all."""
    if not (good and bad) or 1 <= good / bad <= MOST_GOOD:
        return {"good_weight": 1.0, "bad_weight": 1.0}
    return {
        "good_weight": min(1e4, round(max(1.0, bad / good), 2)),
        "bad_weight": min(1e4, round(max(1.0, good / bad), 2)),
    }


def settle_defaults(job: Job, data: CheckedData) -> Job:
    """Returns the job with its epochs, rate and packs filled in, and any weights of KTO."""
    if job.kto and not job.kto.model_fields_set & set(FROM_DATA["kto"]):
        job = job.with_values("kto", **balancing_weights(*data.indexes["train"].balance))
    packs = data.training.packs_per_step
    chosen = {"epochs": data.train.epochs, "learning_rate": data.train.learning_rate, "packs_per_step": packs}
    return job.with_values("train", **chosen)
