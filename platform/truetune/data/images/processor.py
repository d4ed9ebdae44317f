"""A model's own image processor, which decides how an image is cut into tiles and how many tokens it takes."""

import functools
import importlib
import inspect
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.data.images.pixels import decode, read_image
from truetune.data.strict_json import RowError
from truetune.errors import InputError, first_line, nearest, quote, refusing_model

SETTINGS, IMAGE_SETTINGS = "processor_config.json", "preprocessor_config.json"
FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", SETTINGS, IMAGE_SETTINGS)
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # the names under which models ask which tokens are images
OF_TEXT = ("input_ids", "attention_mask", "text_replacement_offsets")


@dataclass(frozen=True)
class ImageText:
    """What stands for one image in a prompt."""

    text: str  # takes the place of the chat template's one image token
    grid: tuple[int, ...]  # its frames, rows and columns of patches, for a model that gives tokens such positions


@dataclass(frozen=True)
class Processor:
    """The files of a processor, as text, so that it reaches nodes that lack the model. It is loaded on first use."""

    files: tuple[tuple[str, str], ...]

    @staticmethod
    def of(folder: Path, arguments: Mapping[str, Any] | None = None) -> "Processor | None":
        """Returns the processor in a model's folder with model.processor_kwargs, or None if it has none for images."""
        if not (settings := processor_files(folder, arguments or {})):
            return None
        texts = {name: (folder / name).read_text("utf-8") for name in FILES if (folder / name).is_file()}
        return Processor(tuple((texts | settings).items()))

    @property
    def loaded(self) -> Any:
        """transformers' processor."""
        return _loaded(self)

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return str(self.loaded.image_token)

    @functools.cached_property
    def placeholder(self) -> int:
        """The id of the tokens whose embeddings an image's features replace."""
        config = json.loads(dict(self.files)["config.json"])
        named = [config[key] for key in ("image_token_id", "image_token_index") if config.get(key) is not None]
        return int(named[0] if named else self.loaded.image_token_id)

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Raises unless the image processor knows each of model.processor_kwargs. It would ignore any other."""
        known = self.loaded.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors", "device"}
        if unknown := sorted(arguments.keys() - known):
            match = nearest(unknown[0], known)
            fix = f"Did you mean {match}?" if match else f"It takes {', '.join(sorted(known))}."
            raise InputError(f"model.processor_kwargs: the image processor takes no {quote(unknown[0])}. {fix}")

    @property
    def with_one_tile(self) -> "Processor":
        """A processor that doesn't cut an image into tiles, each of which would cost a pass of the tower."""
        split, whole = '"do_image_splitting": true', '"do_image_splitting": false'
        return Processor(tuple((name, text.replace(split, whole)) for name, text in self.files))

    def text_of(self, path: str, sha256: str) -> ImageText:
        """Checks an image's file, and returns what stands for it in a prompt."""
        if (image := (hash(path), sha256)) not in self._sizes:  # a path may be a whole data URL
            self._sizes[image] = decode(read_image(path, sha256), path).size
        try:
            return _text_of(self, self._sizes[image])
        except (ValueError, TypeError, ArithmeticError, LookupError) as error:
            raise RowError(
                f"the model's processor fails on the image {quote(path, 300)} ({first_line(error)})",
                "Crop or resize the image, or correct model.processor_kwargs.",
            ) from None

    def inputs(self, images: Sequence[Any]) -> dict[str, Any]:
        """Returns the tensors that the model takes for one example's decoded images, and any TOKEN_TYPES."""
        found = self.loaded(text=[" ".join([self.token] * len(images))], images=[list(images)], return_tensors="pt")
        return {name: value for name, value in found.items() if name not in OF_TEXT}

    @functools.cached_property
    def _sizes(self) -> dict[tuple[int, str], tuple[int, int]]:
        return {}


def processor_files(folder: Path, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Returns the text of each file that has the image processor's settings, with `arguments` written into it."""
    texts = {}
    for name in filter(lambda name: (folder / name).is_file(), (SETTINGS, IMAGE_SETTINGS)):
        with refusing_model(f"{folder}", f"{folder / name}: can't be read as JSON", "Fetch it again."):
            whole = json.loads((folder / name).read_bytes())
            settings = whole.get("image_processor") if name == SETTINGS else whole
        if isinstance(settings, dict):
            settings |= arguments
            texts[name] = json.dumps(whole, indent=2) + "\n"
    return texts


def load_processor(folder: Path) -> Any:
    """Loads transformers' processor without its part for videos, which needs torchvision.

    Images always go through Pillow, since torchvision's results differ, and the bytes mustn't depend on its presence.
    """
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    kind: Any = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    settings = json.loads((folder / SETTINGS).read_bytes()) if (folder / SETTINGS).is_file() else {}
    if isinstance(named := settings.get("processor_class"), str):
        kind = getattr(transformers, named)
    if kind.__name__ == "PixtralProcessor":
        kind = _pixtral_processor()
    taken = inspect.signature(kind.__init__).parameters
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil"),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    for_images = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return for_images(**{name: value for name, value in settings.items() if name in taken} | parts)


def _pixtral_processor() -> Any:
    """Returns Mistral 3's processor. It takes one function from a module that needs torchvision, or from Pillow's."""
    package = "transformers.models.pixtral"
    needing = f"{package}.image_processing_pixtral"
    with ExitStack() as undo:
        if needing not in sys.modules:
            sys.modules[needing] = importlib.import_module(f"{package}.image_processing_pil_pixtral")
            undo.callback(sys.modules.pop, needing)
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


@functools.lru_cache(maxsize=4)
def _loaded(processor: Processor) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in processor.files:
            Path(folder, name).write_text(text, "utf-8")
        fix = "Name a model whose processor is part of transformers, or correct model.processor_kwargs."
        with refusing_model("The model's processor", "The model's image processor can't be loaded", fix, fix):
            return load_processor(Path(folder))


@functools.lru_cache(maxsize=4096)
def _text_of(processor: Processor, size: tuple[int, int]) -> ImageText:
    """Processes a blank image of this size, on which alone the tokens depend."""
    from PIL import Image

    images = [[Image.new("RGB", size)]]
    found = processor.loaded(text=[processor.token], images=images, return_text_replacement_offsets=True)
    [[replaced]] = found["text_replacement_offsets"]
    grid = found["image_grid_thw"][0] if "image_grid_thw" in found else ()
    return ImageText(replaced["replacement"], tuple(map(int, grid)))
