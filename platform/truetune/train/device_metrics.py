"""A step's metrics of the GPUs: their memory, and the share of their peak arithmetic that the model used."""

import re
from dataclasses import dataclass

import torch

from truetune.data.examples import Step
from truetune.data.prefixes import LEAST_SHARED
from truetune.distributed.group import ALONE, Group
from truetune.kernels.packed_batch import shared_prefixes
from truetune.model.device import Device
from truetune.model.weights.architecture import head_width
from truetune.model.weights.loading import LoadedModel

# The makers' dense half-precision TFLOP/s. The first name that matches counts.
PEAKS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "G?H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100S?": 125,
    "T4": 65,
}


@dataclass(frozen=True)
class Cost:
    """A model's FLOPs in training, forward and backward. Recomputed activations don't count."""

    per_token: int
    per_supervised: int  # the head
    per_pair: int  # attention, for a token and one that it sees

    @staticmethod
    def of(model: LoadedModel) -> "Cost":
        config = model.module.config.get_text_config()

        def flops(weight: torch.Tensor) -> int:
            return weight.shape[-2:].numel() * (6 if weight.requires_grad else 4)  # frozen: no gradient of its own

        width = getattr(config, "num_attention_heads", 0) * head_width(model.module)
        return Cost(
            sum(flops(weight) * met for _, weight, met in model.matrices()),
            sum(flops(weight) for weight in model.module.get_output_embeddings().parameters() if weight.ndim > 1),
            12 * config.num_hidden_layers * width,
        )

    def of_step(self, step: Step, group: Group = ALONE) -> int:
        """Returns the step's FLOPs over all workers, which all have to ask. A shared prefix counts once a pack."""
        tokens = pairs = 0
        for pack in step.packs:
            sequences = [each for example in pack.examples for each in example.sequences]
            for example, shared in zip(sequences, shared_prefixes(sequences, LEAST_SHARED), strict=True):
                own = len(example.tokens) - 1 - shared
                tokens, pairs = tokens + own, pairs + own * shared + own * (own + 1) // 2
        tokens, pairs = group.combine([tokens, pairs])
        return tokens * self.per_token + step.supervised * self.per_supervised + pairs * self.per_pair


def peak_flops(gpu: str, precision: str) -> float | None:
    """Returns the GPU's peak FLOP/s, or None if it isn't in the table. TF32 has half the rate."""
    peak = next((peak for name, peak in PEAKS.items() if re.search(rf"\b{name}\b", gpu)), None)
    return peak and peak * (0.5e12 if precision == "fp32" else 1e12)


class DeviceMetrics:
    def __init__(self, model: LoadedModel, device: Device) -> None:
        self._device, self._cost, self._group = device.torch_device, Cost.of(model), model.placement.group
        self._peak = peak_flops(device.name, device.precision)

    def read(self, step: Step, seconds: float) -> dict[str, float]:
        """Returns the fullest GPU's memory in GiB, and the rate of arithmetic: `mfu` is in per cent of the peak."""
        names = ("allocated", "reserved", "max_allocated", "max_reserved")
        stats = torch.cuda.memory_stats(self._device)
        group = self._group
        memory = group.combine([stats[f"{n}_bytes.all.{at}"] for at in ("current", "peak") for n in names[:2]], "MAX")
        figures = {f"{name}_gb": size / 2**30 for name, size in zip(names, memory, strict=True)}
        rate = self._cost.of_step(step, group) / seconds / group.size
        return figures | {"tflops": rate / 1e12} | ({"mfu": 100 * rate / self._peak} if self._peak else {})
