"""Loads a model that is only asked, with no data to say how long its texts will be: a served model, or a scorer's."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers.utils import logging

from truetune.job.model_files import ModelFiles
from truetune.model.device import Device, configure_torch, inference_device
from truetune.model.forward.contract import Forward
from truetune.model.forward.parity import choose_forward
from truetune.model.gpus import count_gpus, has_cuda
from truetune.model.weights.loading import LoadedModel, load_model

CHECKED_LENGTH = 512  # tokens, at which the fast forward pass is compared with the model's own


def context_of(module: Any) -> int:
    """Returns the most tokens that the model takes, which for some has no limit."""
    return getattr(module.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def checked_forward(model: LoadedModel, device: Device, warn: Callable[[str], object] = print) -> Forward:
    """Returns the fastest forward pass that passes the parity check."""
    return choose_forward(model, device, min(context_of(model.module), CHECKED_LENGTH), warn)[0]


def load_scorer(files: ModelFiles, gpu: int) -> tuple[LoadedModel, Forward]:
    """Loads a judge or a reward model in a scorer's own process: on that GPU if there is one, and else on one core."""
    logging.disable_progress_bar()
    if has_cuda():
        torch.cuda.set_device(gpu)
    device, _ = inference_device(bool(count_gpus()))
    configure_torch(device, 1, exact=True)
    model = load_model(files, device, frozen=True)
    forward = checked_forward(model, device)
    model.module.eval()
    return model, forward
