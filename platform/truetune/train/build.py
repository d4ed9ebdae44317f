"""Builds a trainer at step 0: loads the models, chooses their forward passes and makes the objective."""

from collections.abc import Callable, Mapping
from typing import Any

from truetune.losses.objective import objective_class
from truetune.losses.teacher import CachedTeacher, LiveTeacher, Teacher
from truetune.model.device import Device
from truetune.model.forward import EagerForward, Forward
from truetune.model.loading import LoadedModel, load_model
from truetune.model.parity import choose_forward
from truetune.train.config import TrainerConfig
from truetune.train.device_metrics import DeviceMetrics
from truetune.train.trainer import Trainer

Warn = Callable[[str], None]


def build_trainer(
    config: TrainerConfig, device: Device, recorded: Mapping[str, Any], warn: Warn
) -> tuple[Trainer, dict[str, Any]]:
    """Returns the trainer, and the environment that it computes in. `recorded` is the one that the run began in.

    Every worker calls it.
    """
    model = _loader(config)(config.model, device, config.lora, config.train.seed)
    forward = _forward(model, device, config.longest, recorded.get("path"), "This model", warn)
    environment = device.environment | {"path": forward.name}

    def teacher() -> Teacher:
        if config.top_k:
            return CachedTeacher(config.top_k, device)
        live = load_teacher(config, device, warn, recorded.get("teacher_path"))
        environment["teacher_path"] = live.forward.name
        return live

    objective = objective_class(config.objective_settings)(config.objective_settings, model, forward, teacher)
    gpu = DeviceMetrics(model, device) if device.torch_device.type == "cuda" else None
    trainer = Trainer(model, forward, objective, device, config.train, config.total_steps, config.packs_per_step, gpu)
    return trainer, environment | {"shard": config.shard}


def load_teacher(config: TrainerConfig, device: Device, warn: Warn, recorded: str | None = None) -> LiveTeacher:
    assert config.teacher
    model = _loader(config)(config.teacher, device, frozen=True)
    return LiveTeacher(_forward(model, device, config.longest, recorded, "The teacher", warn), model.placement)


def _loader(config: TrainerConfig) -> Callable[..., LoadedModel]:
    if not config.shard:
        return load_model
    from truetune.model.sharded_loading import load_sharded  # FSDP2 takes a second to import

    return load_sharded


def _forward(model: LoadedModel, device: Device, longest: int, recorded: str | None, who: str, warn: Warn) -> Forward:
    eager = EagerForward(model.module, device), "the run began on it"
    forward, reason = eager if recorded == EagerForward.name else choose_forward(model, device, longest)
    if reason:
        what = "takes the slower plain path" if forward.name == EagerForward.name else "computes shared prefixes anew"
        warn(f"{who} {what}, because {reason}.")
    return forward
