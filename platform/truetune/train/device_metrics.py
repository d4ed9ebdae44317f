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

# Each GPU's dense half-precision TFLOP/s, from its data sheet. The first pattern that matches the GPU's name is used.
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
    per_supervised: int  # for the head, which runs only on supervised tokens
    per_pair: int  # for attention, per pair of a query and a key

    @staticmethod
    def of(model: LoadedModel) -> "Cost":
        """Counts the model's FLOPs from the shapes of its matrices."""
        config = model.module.config.get_text_config()

        def flops(weight: torch.Tensor) -> int:
            # Each element costs 2 FLOPs forward, 2 for the input's gradient, and 2 for its own gradient if it has one.
            return weight.shape[-2:].numel() * (6 if weight.requires_grad else 4)

        width = getattr(config, "num_attention_heads", 0) * head_width(model.module)
        return Cost(
            sum(flops(weight) * met for _, weight, met in model.matrices()),
            sum(flops(weight) for weight in model.module.get_output_embeddings().parameters() if weight.ndim > 1),
            12 * config.num_hidden_layers * width,
        )

    def of_step(self, step: Step, group: Group = ALONE) -> int:
        """Returns the step's FLOPs, summed over all workers. Every worker calls it.

        A prefix that several examples of a pack share is counted once.
        """
        tokens = pairs = 0
        for pack in step.packs:
            sequences = [each for example in pack.examples for each in example.sequences]
            for example, shared in zip(sequences, shared_prefixes(sequences, LEAST_SHARED), strict=True):
                own = len(example.tokens) - 1 - shared
                tokens += own
                pairs += own * shared + own * (own + 1) // 2
        tokens, pairs = group.combine([tokens, pairs])
        return tokens * self.per_token + step.supervised * self.per_supervised + pairs * self.per_pair


def peak_flops(gpu: str, precision: str) -> float | None:
    """Returns the GPU's peak FLOP/s, or None if it isn't in the table, which has no rates for fp32."""
    peak = next((peak for name, peak in PEAKS.items() if re.search(rf"\b{name}\b", gpu)), None)
    return None if peak is None or precision == "fp32" else peak * 1e12


class DeviceMetrics:
    """Measures GPU memory and throughput for each step's log line."""

    def __init__(self, model: LoadedModel, device: Device) -> None:
        self._device = device.torch_device
        self._cost = Cost.of(model)
        self._group = model.placement.group
        self._peak = peak_flops(device.name, device.precision)

    def read(self, step: Step, seconds: float) -> dict[str, float]:
        """Returns the GPUs' metrics for a step that took `seconds`. Every worker calls it.

        Memory is in GiB, and is the highest of any worker. `tflops` is per GPU. `mfu` is that as a percentage of the
        GPU's peak, and is left out where `peak_flops` knows none.
        """
        stat_of = {
            "allocated_gb": "allocated_bytes.all.current",
            "reserved_gb": "reserved_bytes.all.current",
            "max_allocated_gb": "allocated_bytes.all.peak",
            "max_reserved_gb": "reserved_bytes.all.peak",
        }
        stats = torch.cuda.memory_stats(self._device)
        memory = self._group.combine([stats[stat] for stat in stat_of.values()], "MAX")
        figures = {name: size / 2**30 for name, size in zip(stat_of, memory, strict=True)}
        rate = self._cost.of_step(step, self._group) / seconds / self._group.size
        figures["tflops"] = rate / 1e12
        if self._peak:
            figures["mfu"] = 100 * rate / self._peak
        return figures
