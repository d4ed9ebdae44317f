"""Builds a trainer at step 0: loads the models, chooses their forward passes and makes the objective."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from truetune.distributed.group import ALONE, Group
from truetune.errors import InputError
from truetune.job.model_files import ModelFiles
from truetune.losses.objective import objective_class
from truetune.losses.router import with_router_loss
from truetune.losses.sampling import Sampling
from truetune.losses.teacher import CachedTeacher, LiveTeacher, Teacher
from truetune.model.device import Device
from truetune.model.forward.contract import EagerForward, Forward
from truetune.model.forward.obstacles import Obstacle
from truetune.model.forward.parity import choose_forward
from truetune.model.frozen_tower import FrozenTower
from truetune.model.sampling.graphs import Graphs
from truetune.model.sampling.sampler import ModelSampler
from truetune.model.vision.sight import Sight
from truetune.model.weights.loading import LoadedModel, load_model
from truetune.train.config import TrainerConfig
from truetune.train.device_metrics import DeviceMetrics
from truetune.train.recomputing import FULLEST, fewest_recomputed
from truetune.train.trainer import Trainer

Warn = Callable[[str], None]


def build_trainer(
    config: TrainerConfig, device: Device, recorded: Mapping[str, Any], warn: Warn, group: Group = ALONE
) -> tuple[Trainer, dict[str, Any]]:
    """Returns the trainer, and its environment: a record of the device, kernels and forward pass that it uses.

    `recorded` is the environment that the run began in, or empty for a new run. Every worker calls this function.
    """
    # A kernel that fails on any worker is dropped on all.
    device = device.without(group.gather(list(device.kernels.fallbacks)))
    model = _loader(config)(config.model, device, config.lora, config.train.seed, group=group)
    model = _with_sight(model, config.model, device, config)
    forward, reason = _forward(model, device, config, recorded, "path", warn)
    device = forward.device  # without any kernel that failed
    environment = device.environment | {"path": forward.name, "path_reason": reason}

    def teacher() -> Teacher:
        """Loads the teacher, live or cached, and adds a live one's forward pass to `environment`."""
        if config.top_k:
            return CachedTeacher(config.top_k, device)
        live, reason = load_teacher(config, device, warn, recorded, group)
        environment.update(teacher_path=live.forward.name, teacher_path_reason=reason)
        environment.update(teacher_fallbacks=live.forward.device.environment["fallbacks"])
        return live

    recomputed = None
    if config.peaks:
        recomputed = fewest_recomputed(config.peaks, device.total_bytes())
        model.placement.keep_gathered(device.dtype, FULLEST * device.total_bytes() - config.peaks[recomputed])
    sampler = ModelSampler(model, forward, cache_gib=config.cache_gib, graphs=Graphs(warn))
    sampling = None
    if config.task:
        sampling = Sampling(config.task, sampler, config.train.seed, config.longest)
    settings = config.objective_settings
    objective = objective_class(settings)(settings, model, forward, teacher, sampling, config.functions)
    # Where the model samples, the rollout measures the other metrics.
    if settings and not sampling and (missing := settings.method.metrics.keys() - set(objective.metrics)):
        raise RuntimeError(f"The Method declares the metric {min(missing)}, which its objective's `metrics` lack")
    trainer = Trainer(
        model,
        forward,
        with_router_loss(objective),
        device,
        config.train,
        config.total_steps,
        config.packs_per_step,
        device_metrics=DeviceMetrics(model, device) if device.torch_device.type == "cuda" else None,
        is_one_pass=True,
        criterion=config.criterion,
        given_sampler=sampler,
        recomputed=recomputed,
        epoch_steps=config.epoch_steps,
    )
    if any(files and files.quantize for files in (config.model, config.teacher)):
        environment["quantiser"] = f"bitsandbytes {version('bitsandbytes')}"
    return trainer, environment | {"shard": config.shard}


def load_teacher(
    config: TrainerConfig, device: Device, warn: Warn, recorded: Mapping[str, Any] | None = None, group: Group = ALONE
) -> tuple[LiveTeacher, str | None]:
    """Loads the live teacher. Returns it, and the reason why it can't take the fast path, or None if it can."""
    assert config.teacher
    device = device.without((recorded or {}).get("teacher_fallbacks", "").split())
    model = _loader(config)(config.teacher, device, frozen=True, group=group)
    model = _with_sight(model, config.teacher, device, config)
    forward, reason = _forward(model, device, config, recorded or {}, "teacher_path", warn)
    return LiveTeacher(forward, model.placement, config.teacher_ends), reason


def _with_sight(model: LoadedModel, files: ModelFiles, device: Device, config: TrainerConfig) -> LoadedModel:
    """Returns the model, ready for images if the job has any."""
    if config.image_caches is None:
        return model
    if cache := config.image_caches.get(files.section):
        tower = FrozenTower.of(files, device, cache)
        return replace(model, sight=Sight(model.module, tower.processor, tower.entry))
    return replace(model, sight=Sight.of(model.module, files))


def _loader(config: TrainerConfig) -> Callable[..., LoadedModel]:
    """Returns the function that loads a model, whole or in shards."""
    if not config.shard:
        return load_model
    from truetune.model.weights.sharded_loading import load_sharded  # FSDP2 takes a second to import

    return load_sharded


def _forward(
    model: LoadedModel, device: Device, config: TrainerConfig, recorded: Mapping[str, Any], entry: str, warn: Warn
) -> tuple[Forward, str | None]:
    """Chooses a model's forward pass. Returns it, and the reason why it isn't the fastest, or None if it is.

    `entry` is the choice's key in the environment: "path" for the model in training, and "teacher_path" for the
    teacher. A run that began on the eager forward pass stays on it.
    """
    who = "This model" if entry == "path" else "The teacher"
    forward: Forward
    reason: str | None
    if recorded.get(entry) == EagerForward.name:
        forward = EagerForward(model.module, device, model.sight)
        reason = recorded.get(f"{entry}_reason") or "the run began on it"
    else:
        files = config.model if entry == "path" else config.teacher
        assert files
        # A passed parity check is remembered under the model's pin and the settings that could change its result.
        pin = config.pins.get(files.section)
        settings = (
            entry,
            files.trained_tokens,
            files.peft_targets,
            files.quantize and files.quantize_experts,
            files.quantize,
            config.lora,
            config.shard,
            *([files.head] if files.head else []),
            *([files.train_vision, files.processor_kwargs] if model.sight else []),
        )
        forward, reason = choose_forward(model, device, config.longest, warn, (pin, settings) if pin else None)
    if reason and model.sight and config.shard:
        raise InputError(
            f"cluster.shard: a sharded model takes images only on the fast path, and this one can't, because {reason}. "
            "Set it to false."
        )
    if reason:
        warn(Obstacle(forward.name, reason).warning(who, config.train.require_fast_path))
    return forward, reason
