"""QLoRA's frozen base: linear layers whose weights are held in bitsandbytes' NF4, and made whole for each use."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune import compat
from truetune.job.model_files import ModelFiles
from truetune.model.weights.architecture import loaded_as
from truetune.model.weights.lora_targets import linear_layers, saved_modules
from truetune.storage.tensor_files import model_entries

if TYPE_CHECKING:
    from truetune.job.schema import Lora

BLOCK = 64  # weights that share a scale
BYTES = 1 / 2 + 4 / BLOCK  # of a weight
CPU_PART = 2**21  # weights made dense at a time; past malloc's threshold, each would be fresh pages


@dataclass(frozen=True)
class Nf4:
    """A matrix in 4 bits: two codes to a byte, and a scale for each BLOCK weights."""

    packed: Tensor
    scales: Tensor
    shape: tuple[int, int]

    @staticmethod
    def of(weight: Tensor) -> "Nf4":
        """Quantises a matrix, or a stack of them as one matrix with the rows of all."""
        weight = weight.flatten(0, -2)
        packed, state = compat.bitsandbytes().quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type="nf4")
        return Nf4(packed, state.absmax, (len(weight), weight.shape[1]))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return torch.ops.bitsandbytes.dequantize_4bit(self.packed, self.scales, BLOCK, "nf4", self.shape, dtype)

    def parts(self) -> Iterator[tuple[slice, "Nf4"]]:
        """Yields the matrix in runs of rows that hold whole blocks, each with its slice. On a GPU there is one run."""
        rows, width = self.shape
        step = BLOCK * max(1, CPU_PART // (BLOCK * width)) if self.packed.device.type == "cpu" else rows
        for first in range(0, rows, step):
            last = min(rows, first + step)
            codes = self.packed[first * width // 2 : math.ceil(last * width / 2)]
            scales = self.scales[first * width // BLOCK : math.ceil(last * width / BLOCK)]
            yield slice(first, last), Nf4(codes, scales, (last - first, width))


@dataclass(frozen=True)
class InFile:
    """Where a layer's weight is stored."""

    file: Path
    name: str
    transposed: bool  # as [in, out]

    def read(self) -> Tensor:
        """Returns the weight as [out, in]. The file is opened anew, so that its pages don't add up in this process."""
        with safe_open(self.file, "pt") as tensors:
            weight = tensors.get_tensor(self.name)
        return weight.T if self.transposed else weight


def unfilled(shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Returns a stand-in for a weight that takes no memory, for PEFT, which looks at its shape and dtype."""
    weight: Any = torch.full((), torch.nan, dtype=dtype, device=device).expand(*shape)
    weight._is_hf_initialized = True  # or a parent module would fill it with random numbers
    return weight


class QuantisedLinear(nn.Linear):
    """A frozen linear layer that has no weight of its own. Whoever reads `weight` gets a new, dense one."""

    _is_hf_initialized = True  # or transformers would fill it with random numbers

    def __init__(self, layer: Any, source: InFile | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        self.register_parameter("bias", layer.bias)
        self.sources = [source] if source else []
        self.shape = torch.Size([self.out_features, self.in_features])
        self.dtype = dtype
        self.held: Nf4 | None = None
        self.instead: Callable[[], Tensor] | None = None  # makes the weight, once training is over

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if self.instead:
            return self.instead().to(self.dtype)
        if self.held:
            return self.held.dense(self.dtype)
        return unfilled(self.shape, self.dtype)

    def read(self) -> Tensor:
        """Returns the weight as the model's files have it, as [out, in]."""
        return self.sources[0].read()

    def times(self, x: Tensor, linear: Callable[..., Tensor], backward: bool = False) -> Tensor:
        """Returns `linear(x, weight)`, or if `backward` `linear(x, weight.T)`. Few rows are dense at a time."""
        if self.instead or not self.held:
            return linear(x, self.weight.T if backward else self.weight)
        if backward:
            products = (linear(x[..., rows].contiguous(), part.dense(self.dtype).T) for rows, part in self.held.parts())
            return functools.reduce(Tensor.add_, products)
        if x.is_cuda and self.in_features % BLOCK == 0:
            # For the sampler's few rows, bitsandbytes' kernel reads the 4 bits as they are.
            return torch.ops.bitsandbytes.gemm_4bit(
                x, self.held.packed, self.held.shape, self.held.scales, BLOCK, "nf4"
            )
        columns = [linear(x, part.dense(self.dtype)) for _, part in self.held.parts()]
        return torch.cat(columns, -1) if len(columns) > 1 else columns[0]

    def forward(self, x: Tensor) -> Tensor:
        out = _Matmul.apply(x.to(self.dtype), self)
        return out if self.bias is None else out + self.bias.to(self.dtype)


class _Matmul(torch.autograd.Function):
    """A QuantisedLinear's product. Its backward pass makes the dense weight again, which autograd would keep."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantisedLinear) -> Tensor:
        ctx.layer = layer
        return layer.times(x, F.linear)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.times(grad.to(ctx.layer.dtype), F.linear, backward=True), None


def quantisable(model: Any, lora: "Lora | None", base: ModelFiles) -> list[str]:
    """Returns the text model's frozen linear layers, but for its head and its routers."""
    trained = saved_modules(model, lora, base) if lora else {}
    return [
        name
        for name in linear_layers(model)
        if name not in trained and type(model.get_submodule(name)) in (nn.Linear, Conv1D)
    ]


def empty_layers(model: Any, lora: "Lora | None", base: ModelFiles, dtype: torch.dtype, has_files: bool) -> None:
    """Puts unfilled layers into a model that has no weights yet, so that transformers doesn't load theirs.

    A layer stays as it is unless the files hold its weight as one tensor of its shape.
    """
    stored = model_entries(base.folder) if has_files else {}
    names = {parameter: name for name, (parameter, is_cut) in loaded_as(model, stored).items() if not is_cut}
    for path in quantisable(model, lora, base):
        layer = model.get_submodule(path)
        name = names.get(f"{path}.weight")
        if not has_files:
            model.set_submodule(path, QuantisedLinear(layer, None, dtype))
        elif name and stored[name].shape == tuple(layer.weight.shape):
            source = InFile(stored[name].file, name, isinstance(layer, Conv1D))
            model.set_submodule(path, QuantisedLinear(layer, source, dtype))


def fill_layers(model: nn.Module, device: torch.device) -> None:
    """Reads and quantises the weights, one at a time."""
    for layer in quantised_layers(model):
        layer.held = Nf4.of(layer.read().to(device))


def quantised_layers(model: nn.Module) -> list[QuantisedLinear]:
    return [module for module in model.modules() if isinstance(module, QuantisedLinear)]
