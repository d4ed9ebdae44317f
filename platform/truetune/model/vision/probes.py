"""Made-up examples with images, for the parity check."""

import hashlib
import io
from collections.abc import Sequence

import numpy as np

from truetune.data.examples import Example, ExampleImage
from truetune.data.images.pixels import data_url
from truetune.data.images.processor import Processor

SIZE = 48, 80  # rows and columns of pixels: unequal, so that swapping the two would show


def with_images(examples: Sequence[Example], processor: Processor) -> list[Example]:
    """Returns three probes with an image after their first tokens. The first two share theirs."""
    from PIL import Image

    probes = []
    for example, seed in zip(examples, (0, 0, 1), strict=False):
        pixels = np.random.default_rng(seed).integers(0, 256, (*SIZE, 3), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        path, sha256 = data_url(file.getvalue(), "png"), hashlib.sha256(file.getvalue()).hexdigest()
        text, placeholder = processor.text_of(path, sha256), processor.placeholder
        own = processor.loaded.tokenizer.encode(text.text, add_special_tokens=False)
        opening, rest = (np.where(some == placeholder, 0, some) for some in (examples[0].tokens[:2], example.tokens))
        tokens = np.concatenate([opening, own, rest])
        image = ExampleImage(sha256, path, len(opening) + own.index(placeholder), own.count(placeholder), text.grid)
        probes.append(Example("", tokens, np.arange(len(tokens)) > len(opening) + len(own), images=(image,)))
    return probes
