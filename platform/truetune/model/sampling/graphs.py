"""Replays a decoding step as a CUDA graph. Launching its thousand small kernels one by one is slower than they are."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.errors import first_line

# A step reads its inputs from tensors that stay in place, and returns logits. Running it twice must do no harm.
DecodingStep = Callable[[], Tensor]


@dataclass
class Graphs:
    """Turns a model's decoding steps into graphs, until that fails once. A graph gives the plain step's bytes."""

    warn: Callable[[str], object]
    has_failed: bool = False

    def fastest(self, step: DecodingStep) -> DecodingStep:
        """Returns the step as a graph if one replay equals the plain step, and otherwise the step itself."""
        if self.has_failed:
            return step
        expected = step()  # which also compiles its kernels, and casts its weights
        try:
            replay = capture(step)
            if torch.equal(replay().view(torch.int32), expected.view(torch.int32)):
                return replay
            reason = "a replay gave other bytes"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = first_line(error)
        self.has_failed = True
        self.warn(f"Sampling is slower, since this model's step can't be replayed as a CUDA graph: {reason}.")
        return step


def capture(step: DecodingStep) -> DecodingStep:
    """Records the step's kernels, and returns a function that launches them again. Each call overwrites the result."""
    # A graph can't hold a step that waits for the GPU. Finding that out during a capture would spoil CUDA's state.
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog makes calls meanwhile
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
