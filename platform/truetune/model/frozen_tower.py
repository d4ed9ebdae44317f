"""A frozen vision tower, which runs once for each image. Its results are kept in an `ImageCache`."""

import functools
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch
from safetensors.torch import load, save
from torch import nn

from truetune.data.images.cache import ImageCache
from truetune.data.images.processor import Processor
from truetune.job.model_files import ModelFiles
from truetune.model.device import Device
from truetune.model.forward.fused_linear import fused_linear
from truetune.model.forward.prepared_weights import PreparedWeights
from truetune.model.vision import tower
from truetune.model.weights.architecture import text_body, use_attention
from truetune.model.weights.dequantised import dense
from truetune.model.weights.loading import align, load_weights

LIBRARIES = ("torch", "transformers", "pillow")


@dataclass(frozen=True)
class FrozenTower:
    """Reads an image's entry from the cache, and computes one that is missing.

    For that it loads a tower of its own, whole, so an entry has the same bytes whichever process makes it.
    """

    base: ModelFiles
    processor: Processor
    device: Device
    cache: ImageCache

    @staticmethod
    def of(base: ModelFiles, device: Device, cache: ImageCache) -> "FrozenTower":
        processor = Processor.of(base.folder, base.processor_kwargs)
        assert processor
        environment = device.environment, list(map(version, LIBRARIES))
        return FrozenTower(base, processor, device, cache.computed_in(environment))

    def fill(self, path: str, sha256: str) -> bool:
        """Makes sure that the cache has the image. Returns whether it had to be computed."""
        if is_missing := self.cache.read(sha256) is None:
            self._compute(path, sha256)
        return is_missing

    def entry(self, path: str, sha256: str) -> tower.Entry:
        """Returns the image's `features`; or if the projector is trained, what `after_projectors` takes."""
        stored = load(self.cache.read(sha256) or self._compute(path, sha256))
        # A copy is aligned, on which a matmul's rounding can depend.
        return {name: each.to(self.device.torch_device, copy=True) for name, each in stored.items()}

    def _compute(self, path: str, sha256: str) -> bytes:
        model = self._model
        inputs = tower.pixel_inputs(self.processor, [(path, sha256)], self.device.torch_device)
        with torch.no_grad(), self.device.autocast():
            if self.base.train_vision == "projector":
                entry = tower.before_projectors(model, inputs)
            else:
                entry = {"features": tower.features(model, inputs)}
        stored = save({name: each.cpu() for name, each in entry.items()})
        self.cache.write(sha256, stored)
        return stored

    @functools.cached_property
    def _model(self) -> Any:
        """The model without the layers of its text model, and with our matmuls."""

        def without_text_layers(model: Any) -> None:
            text_body(model).layers = nn.ModuleList()

        with torch.random.fork_rng([]):  # a step may be under way, whose dropout mustn't change
            base = dense(replace(self.base, trained_tokens=(), quantize=None))
            model = load_weights(base, self.device.dtype, without_text_layers).requires_grad_(False).eval()
        nn.Module.to(model, self.device.torch_device)
        align(model)
        use_attention(model, "eager", fast_tower=True)
        weights = PreparedWeights(self.device)
        for module in model.modules():
            if forward := fused_linear(module, weights):
                module.forward = forward
        return model
