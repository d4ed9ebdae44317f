"""How a loaded model gets an image's features: from its own tower, or from the cache of a frozen one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from truetune.data.examples import ExampleImage
from truetune.data.images.processor import TOKEN_TYPES, Processor
from truetune.job.model_files import ModelFiles
from truetune.model.vision import tower
from truetune.model.weights.architecture import vision_weights

REMEMBERED = 64  # images whose features a frozen model with no cache keeps in memory


@dataclass(frozen=True)
class Sight:
    model: Any
    processor: Processor
    cached: Callable[[str, str], tower.Entry] | None = None  # a `FrozenTower`'s `entry`

    @staticmethod
    def of(model: Any, files: ModelFiles) -> "Sight":
        """Returns the sight of a model that runs its own tower."""
        processor = Processor.of(files.folder, files.processor_kwargs)
        assert processor
        return Sight(model, processor)

    def features(self, image: ExampleImage) -> Tensor:
        """Returns an image's features[K, N, D], as `tower.features` does. Gradients reach whatever is trained."""
        if not self.cached:
            return self._from_own_tower(image.path, image.sha256)
        entry = self.cached(image.path, image.sha256)
        return entry["features"] if "features" in entry else tower.after_projectors(self.model, entry)

    @functools.cached_property
    def _from_own_tower(self) -> Callable[[str, str], Tensor]:
        def run(path: str, sha256: str) -> Tensor:
            return tower.features(self.model, tower.pixel_inputs(self.processor, [(path, sha256)], self.model.device))

        is_trained = any(weight.requires_grad for weight in vision_weights(self.model, "all"))
        return run if is_trained else functools.lru_cache(REMEMBERED)(run)


def own_inputs(sight: Sight | None, images: Sequence[ExampleImage], tokens: Tensor) -> dict[str, Tensor]:
    """Returns what the model's own forward pass takes beside tokens[1, L], for the images in them."""
    if not images:
        return {}
    assert sight
    inputs = tower.pixel_inputs(sight.processor, [(each.path, each.sha256) for each in images], tokens.device)
    return inputs | {name: (tokens == sight.processor.placeholder).long() for name in TOKEN_TYPES if name in inputs}
