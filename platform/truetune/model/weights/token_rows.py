"""The embedding's and the head's rows of single tokens: adds rows for new ones, and trains them under LoRA."""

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
    """Gives the embedding and the head a row for each of these ids. A new row is the mean of the others.

    It leaves them whole, even if they were sharded.
    """
    if not tokens:
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied, count = head.weight is embedding.weight, max(len(embedding.weight), max(tokens) + 1)

    def grown(weight: Tensor) -> nn.Parameter:
        rows = whole(weight)
        total = torch.stack([some.sum(0, dtype=torch.float64) for some in rows.split(4096)]).sum(0)
        new = (total / len(rows) * (rows.ndim > 1)).to(rows.dtype)  # a bias starts at zero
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
    """The trained rows that PEFT puts in place of some of a frozen matrix's."""

    ids: Tensor  # [N]
    weight: Tensor  # [N, D]

    @staticmethod
    def of(layer: Any) -> "TokenRows | None":
        """`layer` is a model's embedding or its head."""
        if (adapter := getattr(layer, "token_adapter", None)) is None or adapter.disable_adapters:
            return None
        weight = adapter.trainable_tokens_delta["default"]
        return TokenRows(to_device(np.array(adapter.token_indices["default"]), weight.device), weight)


def frozen_layer(layer: Any) -> Any:
    """Returns an embedding or a head without PEFT's wrapper for trained rows."""
    return layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer


def fused_embedding(module: Any) -> Callable[[Tensor], Tensor] | None:
    """Returns a `forward` for an embedding with trained rows. PEFT's own would copy the whole table for each call."""
    adapter: Any = getattr(module, "token_adapter", None)
    if not (isinstance(adapter, TrainableTokensLayer) and isinstance(adapter.base_layer, nn.Embedding)):
        return None

    def forward(tokens: Tensor) -> Tensor:
        embedded, rows = frozen_layer(module)(tokens), TokenRows.of(module)
        if rows is None:
            return embedded
        is_trained, which = (tokens[..., None] == rows.ids).max(-1)
        trained = F.embedding(which, rows.weight).to(embedded.dtype)
        scale = torch.as_tensor(getattr(adapter.base_layer, "embed_scale", 1)).to(embedded.dtype)  # as Gemma's
        return torch.where(is_trained[..., None], trained * scale, embedded)

    return forward
