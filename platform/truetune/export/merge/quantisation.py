"""A QLoRA adapter's note on the base that it was trained against, and that base's tensors for a merge."""

import functools
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from truetune.errors import InputError, quote, refusing
from truetune.export.floats import narrow
from truetune.export.stored import Stored

QUANTISATION = "quantisation.json"
DENSE: Final = "dense"
DEQUANTISED: Final = "dequantised"
_one_at_a_time = threading.Lock()


class Quantisation(BaseModel):
    format_version: Literal[1, 2] = 2  # from 2 on, a tensor may be a stack of experts
    quantize: Literal["nf4"] = "nf4"
    merge_into: str  # DENSE or DEQUANTISED
    val_loss: dict[str, float]  # of each merge
    tensors: dict[str, bool]  # those that were quantised, and whether each is stored as [in, out]


def quantisation_in(folder: Path) -> Quantisation | None:
    if not (path := folder / QUANTISATION).is_file():
        return None
    with refusing(f"{path}: can't be read", "Restore it, or upgrade Truetune.", OSError, ValidationError):
        return Quantisation.model_validate_json(path.read_bytes())


@dataclass(frozen=True)
class Dequantised(Stored):
    """A tensor as it comes back from 4 bits."""

    transposed: bool

    def raw(self, rows: slice) -> np.ndarray:
        return narrow(self.read(rows), self.dtype)[0]

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        with _one_at_a_time:
            return _there_and_back(self)[rows].copy()


@functools.lru_cache(maxsize=2)  # one tensor's blocks come one after another
def _there_and_back(tensor: Dequantised) -> np.ndarray:
    import torch

    from truetune.model.weights.quantised import InFile, Nf4

    values = Nf4.of(InFile(tensor.file, tensor.name, tensor.transposed).read()).dense(torch.float32).numpy()
    return values.T if tensor.transposed else values


def as_trained_against(stored: dict[str, Stored], note: Quantisation, adapter: str) -> dict[str, Stored]:
    """Returns the base's tensors, with each one that the adapter's run quantised rounded through 4 bits."""
    if missing := [name for name in note.tensors if name not in stored or len(stored[name].shape) < 2]:
        name = missing[0]
        raise InputError(f"{adapter}: was trained on a base with the matrix {quote(name, 200)}. Name that base.")
    return stored | {name: Dequantised(**vars(stored[name]), transposed=flag) for name, flag in note.tensors.items()}


def merge_losses(figures: dict[str, float]) -> dict[str, float]:
    """Returns each merge's validation loss, from the figures that a run's workers end with."""
    return {merge: figures[f"{merge}_loss"] for merge in (DENSE, DEQUANTISED) if f"{merge}_loss" in figures}


def better_merge(losses: dict[str, float]) -> str:
    """Returns the merge to ship. If neither was validated, it is into the base that the adapter was trained on."""
    return min(losses, key=losses.__getitem__, default=DEQUANTISED)
