"""Adds rows for new tokens to the embedding and the head, and lets LoRA runs train those rows alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from truetune.distributed.shards import whole
from truetune.kernels.transfer import to_device


def make_room(model: Any, tokens: tuple[int, ...]) -> None:
    """Grows the embedding and the head, where needed, so that they have a row for each id in `tokens`.

    A new row starts as the mean of the existing rows, and a new bias as zero. Unless `tokens` is empty, both matrices
    end up whole on every worker, even if they were sharded.
    """
    if not tokens:
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head.weight is embedding.weight
    count = max(len(embedding.weight), max(tokens) + 1)

    def grown(weight: Tensor) -> nn.Parameter:
        rows = whole(weight)
        total = torch.stack([some.sum(0, dtype=torch.float64) for some in rows.split(4096)]).sum(0)
        factor = 1 if rows.ndim > 1 else 0  # a bias starts at zero
        new = (total / len(rows) * factor).to(rows.dtype)
        return nn.Parameter(torch.cat([rows, new.expand(count - len(rows), *new.shape)]))

    embedding.weight = grown(embedding.weight)
    head.weight = embedding.weight if is_tied else grown(head.weight)
    if head.bias is not None:
        head.bias = grown(head.bias)
    embedding.num_embeddings = head.out_features = model.config.get_text_config().vocab_size = count
    for part in (model, model.config):
        if "vocab_size" in vars(part):
            part.vocab_size = count


@dataclass(frozen=True)
class TokenRows:
    """The trained rows of N tokens, which PEFT uses in place of those tokens' rows in a frozen embedding or head."""

    ids: Tensor  # [N]
    weight: Tensor  # [N, D]

    @staticmethod
    def of(layer: Any) -> "TokenRows | None":
        """Returns the trained rows of an embedding or a head, or None if it has none or its adapter is disabled."""
        if (adapter := getattr(layer, "token_adapter", None)) is None or adapter.disable_adapters:
            return None
        weight = adapter.trainable_tokens_delta["default"]
        return TokenRows(_ids_on(weight.device, tuple(adapter.token_indices["default"])), weight)


@functools.cache
def _ids_on(device: torch.device, ids: tuple[int, ...]) -> Tensor:
    """Returns the ids on the device. They are kept, since a CUDA graph would copy them again from freed memory."""
    return to_device(np.array(ids), device)


def frozen_layer(layer: Any) -> Any:
    """Returns an embedding or a head without PEFT's wrapper for trained rows."""
    return layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer


def fused_embedding(module: Any) -> Callable[[Tensor], Tensor] | None:
    """Returns a faster `forward` for an embedding with trained rows, or None for any other module.

    PEFT's own `forward` copies the whole table on each call.
    """
    adapter: Any = getattr(module, "token_adapter", None)
    if not (isinstance(adapter, TrainableTokensLayer) and isinstance(adapter.base_layer, nn.Embedding)):
        return None

    def forward(tokens: Tensor) -> Tensor:
        embedded = frozen_layer(module)(tokens)
        rows = TokenRows.of(module)
        if rows is None:
            return embedded
        is_trained, which = (tokens[..., None] == rows.ids).max(-1)
        trained = F.embedding(which, rows.weight).to(embedded.dtype)
        scale = torch.as_tensor(getattr(adapter.base_layer, "embed_scale", 1)).to(embedded.dtype)  # Gemma has one
        return torch.where(is_trained[..., None], trained * scale, embedded)

    return forward
