"""The images of a packed batch: where their features go, their tokens' positions, and attention inside each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.data.examples import Example, ExampleImage
from truetune.kernels.packed_batch import PackedBatch
from truetune.kernels.transfer import to_device
from truetune.model.vision.sight import Sight

TWO_WAY = ("gemma3",)  # the model types in which an image's tokens see each other in both directions


@dataclass(frozen=True)
class PackedImages:
    """The images whose tokens a batch of T tokens computes. One that is in a shared prefix comes only once."""

    sight: Sight
    images: list[tuple[ExampleImage, int]]  # each with how many of its placeholders are in a shared prefix
    places: Tensor  # [N], where the other placeholders are in the batch
    positions: Tensor | None  # [3, 1, T], for Qwen-VL, whose positions follow an image's rows and columns
    offsets: list[int]  # for each example, what such positions add to the position of any later token
    # For each stretch of tokens that see each other: its length, and its example's tokens up to its end.
    two_way: list[tuple[int, Tensor]]

    @staticmethod
    def of(examples: Sequence[Example], batch: PackedBatch, sight: Sight) -> "PackedImages":
        device, placeholder = batch.inputs.device, sight.processor.placeholder
        images, places, positions, offsets, two_way = [], [], [], [], []
        for example, span in zip(examples, batch.spans, strict=True):
            tokens, indices = example.tokens[:-1], span.indices.numpy()
            # An answer that the model has sampled may hold the placeholder's id too.
            own = np.flatnonzero(tokens == placeholder)[: sum(image.count for image in example.images)]
            for image, some in zip(
                example.images, np.split(own, np.cumsum([x.count for x in example.images], dtype=int)), strict=False
            ):
                if some[-1] >= span.shared:
                    images.append((image, int((some < span.shared).sum())))
            places.append(indices[own[own >= span.shared]])
            if any(image.grid for each in examples for image in each.images):
                grid = _grid_positions(sight.model, tokens, own, example.images)
                positions.append(grid[:, span.shared :])
                offsets.append(int(grid.max()) + 1 - len(tokens))
            if sight.model.config.model_type in TWO_WAY:
                stretches = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
                computed = [some for some in stretches if len(some) and some[0] >= span.shared]
                two_way += [(len(some), to_device(indices[: some[-1] + 1], device)) for some in computed]
        joined = to_device(np.concatenate(positions, 1), device)[:, None] if positions else None
        return PackedImages(sight, images, to_device(np.concatenate(places), device), joined, offsets, two_way)

    def inputs(self, embedding: Any, tokens: Tensor) -> dict[str, Any]:
        """Returns the keywords that give a text model tokens[1, T] with the images in them."""
        distinct = {image.sha256: image for image, _ in self.images}
        by_hash = {sha256: self.sight.features(image) for sha256, image in distinct.items()}
        first, *deep = torch.cat([by_hash[image.sha256][:, shared:] for image, shared in self.images], 1)
        embedded = embedding(tokens.index_fill(1, self.places, 0))  # a placeholder may have no row
        inputs = {
            "input_ids": None,
            "inputs_embeds": embedded.index_copy(1, self.places, first[None].to(embedded.dtype)),
        }
        if self.positions is not None:
            inputs["position_ids"] = self.positions
        if deep:
            is_image = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(1, self.places, True)
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deep}
        return inputs

    def with_two_way_attention(
        self, causal: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Returns causal[1, T, H, D], the result of attention, with the images' tokens computed again.

        Each now sees all of its image, and the `window` limits only how far back it sees.
        """
        rows, results = [], []
        for length, seen in self.two_way:
            rows.append(seen[-length:])
            mask = None
            if window and window < len(seen):
                mask = torch.ones(length, len(seen), dtype=torch.bool, device=seen.device)
                mask = mask.triu(len(seen) - length + 1 - window)
            keys, values = (states.index_select(2, seen).to(query.dtype) for states in (key, value))
            own = query.index_select(2, rows[-1])
            results.append(F.scaled_dot_product_attention(own, keys, values, mask, scale=scale, enable_gqa=True))
        return causal.index_copy(1, torch.cat(rows), torch.cat(results, 2).transpose(1, 2).to(causal.dtype))


def _grid_positions(model: Any, tokens: np.ndarray, own: np.ndarray, images: Sequence[ExampleImage]) -> np.ndarray:
    """Returns the positions[3, L] that the model's own code gives an example, whose placeholders are at `own`."""
    if not images:
        return np.tile(np.arange(len(tokens)), (3, 1))
    is_image = torch.zeros(1, len(tokens), dtype=torch.int64).index_fill_(1, torch.from_numpy(own), 1)
    grids = torch.tensor([image.grid for image in images])
    ids = torch.tensor(tokens, dtype=torch.int64)[None]
    positions, _ = model.base_model.get_rope_index(ids, mm_token_type_ids=is_image, image_grid_thw=grids)
    return positions[:, 0].numpy()
