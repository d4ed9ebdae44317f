"""Warns about settings that are allowed, but would give a worse result than the user expects."""

from truetune.job.schema import Job
from truetune.preflight.model_info import ModelInfo

HIGHEST_RATE = 0.05


def rate_warnings(rate: float) -> list[str]:
    """Returns a warning if the learning rate is far too high."""
    if rate <= HIGHEST_RATE:
        return []
    return [f"train.learning_rate is {rate:g}, which will wreck the model. Usual are 2e-4 for LoRA, else 2e-5."]


def quantisation_warnings(job: Job, info: ModelInfo) -> list[str]:
    """Returns a warning for each quantised model in which under half of the layers' weights can be quantised."""
    warnings = []
    for (section, source), model in zip(job.sources.items(), (info, info.teacher), strict=False):
        if not (source.quantize and model):
            continue
        sizes = model.sizes
        in_layers = sizes.total - sizes.trainable - sizes.ends - sizes.carried
        if 2 * (sizes.linear + sizes.experts) < in_layers:
            warnings.append(
                f"{section}.quantize: only {sizes.linear / sizes.total:.0%} of the weights are in linear layers, and "
                "this model's experts stay as they are, so it saves little memory."
            )
    return warnings
