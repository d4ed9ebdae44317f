"""Warnings of settings that are allowed, and would give a worse model than their user expects."""

from truetune.job.schema import Job
from truetune.preflight.model_info import ModelInfo

HIGHEST_RATE = 0.05


def rate_warnings(rate: float) -> list[str]:
    if rate <= HIGHEST_RATE:
        return []
    return [f"train.learning_rate is {rate:g}, which will wreck the model. Usual are 2e-4 for LoRA, else 2e-5."]


def quantisation_warnings(job: Job, info: ModelInfo) -> list[str]:
    """Returns a warning for each quantised model most of whose layers' weights stay as they are."""
    models = zip(job.sources.items(), (info, info.teacher), strict=False)
    return [
        f"{section}.quantize: only {sizes.linear / sizes.total:.0%} of the weights are in linear layers, and stacked "
        "experts stay as they are, so it saves little memory."
        for (section, source), model in models
        if source.quantize
        and model
        and 2 * (sizes := model.sizes).linear < sizes.total - sizes.trainable - sizes.ends - sizes.carried
    ]
