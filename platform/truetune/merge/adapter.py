"""Folds a run's LoRA adapter into its base model."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from truetune.engine.model import load_weights, save_model
from truetune.job.base_model import BaseModel


def merge_adapter(base: BaseModel, adapter: Path, output: Path) -> None:
    """Adds in fp32, and rounds once to the base's dtype."""
    model = load_weights(base, torch.float32)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        adapted: Any = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        _untie_if_adapted(model)
        adapted.merge_and_unload(safe_merge=True)
    save_model(model, base, output)


def _untie_if_adapted(model: PreTrainedModel) -> None:
    """In training, LoRA on a tied embedding or head changed that side only."""
    embedding: Any = model.get_input_embeddings()
    head: Any = model.get_output_embeddings()
    if embedding.weight is head.weight and (isinstance(embedding, LoraLayer) or isinstance(head, LoraLayer)):
        layer = head.get_base_layer() if isinstance(head, LoraLayer) else head
        layer.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
