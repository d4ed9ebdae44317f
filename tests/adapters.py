"""Adapters as PEFT makes and saves them, with weights far from zero, and the logits that PEFT gives."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests import plain

TOKENS = torch.cat([torch.arange(1, 20), torch.arange(300, 320)])[None]


def save_adapter(folder, base, vocabulary=None, seed=0, **settings):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(resized(base, vocabulary), LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data.add_(torch.randn_like(weight) * 0.2)
        adapted.save_pretrained(folder)
    return folder


def resized(base, vocabulary):
    model = plain.load(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def attached(base, adapter, vocabulary=None):
    with warnings.catch_warnings(action="ignore"):
        return logits(PeftModel.from_pretrained(resized(base, vocabulary), adapter))


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS).logits
