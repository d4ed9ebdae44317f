"""How many layers `train.activation_checkpointing: auto` computes again. That changes no byte, so memory decides."""

from collections.abc import Sequence

FULLEST = 0.8  # of a GPU's memory; the rest is for the allocator's waste and the estimate's error


def fewest_recomputed(peaks: Sequence[float], memory: float) -> int:
    """Returns the fewest layers with which a worker fits its GPU's `memory`, or all of them if it never does.

    `peaks[n]` is the estimated peak, in bytes, with `n` layers computed again.
    """
    return next((layers for layers, peak in enumerate(peaks) if peak <= FULLEST * memory), len(peaks) - 1)
