"""Runs a model's vision tower and its projector on one image at a time, so that no other image can change a bit."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from truetune.data.images.pixels import decode, read_image
from truetune.data.images.processor import Processor
from truetune.data.strict_json import RowError
from truetune.errors import InputError, ManifestError
from truetune.model.weights.architecture import projectors

Entry = dict[str, Tensor]  # what is kept of one image


def pixel_inputs(processor: Processor, images: Sequence[tuple[str, str]], device: torch.device) -> dict[str, Tensor]:
    """Returns the tensors that the model takes for some images, each of which is a path and a hash."""
    try:
        decoded = [decode(read_image(path, sha256), path) for path, sha256 in images]
    except RowError as error:
        raise ManifestError(f"While the model was running, {error.problem}", error.fix) from None
    return {name: torch.as_tensor(value).to(device) for name, value in processor.inputs(decoded).items()}


def features(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns one image's features[K, N, D]: its N embeddings, and then what Qwen3-VL adds after its first layers."""
    run = model.base_model.get_image_features
    taken = inspect.signature(run).parameters
    output = run(**{name: value for name, value in inputs.items() if name in taken}, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([_rows(level) for level in levels])


def _rows(level: Tensor | Sequence[Tensor]) -> Tensor:
    parts = [level] if isinstance(level, Tensor) else level
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def before_projectors(model: Any, inputs: Mapping[str, Tensor]) -> Entry:
    """Runs the tower, and returns all that `after_projectors` needs to make the image's features without it.

    That is each projector's arguments, and `rows`, which says where each feature is among the projectors' outputs.
    """
    entry: Entry = {}
    outputs: dict[int, Tensor] = {}

    def record(number: int, _module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        entry.update({f"{number}.{place}": each.clone().contiguous() for place, each in enumerate(arguments)})
        outputs[number] = output

    with ExitStack() as hooks:
        for number, projector in enumerate(projectors(model)):
            hooks.enter_context(projector.register_forward_hook(functools.partial(record, number)))
        wanted = features(model, inputs)
    made = _rows([outputs[number] for number in sorted(outputs)])
    _, kinds = torch.cat([made, wanted.flatten(0, 1)]).unique(dim=0, return_inverse=True)
    row_of_kind = {kind: row for row, kind in enumerate(kinds[: len(made)].tolist())}
    rows = [row_of_kind.get(kind, -1) for kind in kinds[len(made) :].tolist()]
    if min(rows) < 0:
        raise InputError("model.train_vision: this model changes its features after the projector. Set it to all.")
    return entry | {"rows": torch.tensor(rows).view(wanted.shape[:2])}


def after_projectors(model: Any, entry: Entry) -> Tensor:
    """Returns an image's features[K, N, D] from what `before_projectors` has kept, under autograd."""
    outputs = []
    for number, projector in enumerate(projectors(model)):
        if arguments := [entry[name] for name in sorted(entry) if name.startswith(f"{number}.")]:
            outputs.append(projector(*arguments))
    rows = entry["rows"]
    return _rows(outputs).index_select(0, rows.flatten()).unflatten(0, rows.shape)
