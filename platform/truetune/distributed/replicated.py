"""The Reducer for replicated weights, where every worker holds the whole model."""

import re
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truetune.distributed.group import ALONE, Group
from truetune.distributed.reducer import Reducer, StepGradient
from truetune.kernels.table import Kernels

BUCKET = 2**22  # a bucket is closed once it has this many elements


class ReplicatedReducer(Reducer):
    """Adds up this worker's gradients locally, and all-reduces the sum once in each step.

    The weights are divided into buckets. During the worker's last backward pass, each bucket is sent as soon as all its
    gradients have arrived. All workers send the buckets in one fixed order, which is the order in which a backward pass
    usually completes them.
    """

    def __init__(
        self, weights: dict[str, Tensor], kernels: Kernels, packs_per_step: int, exact: bool, group: Group = ALONE
    ) -> None:
        # Numbered layers come first, from the last one back. The other weights follow, because the head's gradient
        # doesn't come through autograd, so no hook says when it is complete.
        order = list(reversed(weights))
        order.sort(key=lambda name: not re.search(r"\.\d+\.", name))
        super().__init__(
            weights, {name: weights[name].numel() for name in order}, kernels, packs_per_step, exact, group
        )
        self._buckets: list[list[str]] = []
        for name in order:
            if not self._buckets or self._spans[name].start - self._stretch(self._buckets[-1]).start >= BUCKET:
                self._buckets.append([])
            self._buckets[-1].append(name)
        self._sent: list[Any] = []  # the handles of the all-reduces that have started, in the buckets' order
        self._complete: set[Tensor] = set()  # the weights whose gradient has arrived in the last backward pass
        self._hooks = ExitStack()

    def start_step(self, loss_scale: float) -> None:
        super().start_step(loss_scale)
        self._hooks.close()
        for weight in self.weights.values():  # an interrupted backward pass may have left gradients
            weight.grad = None

    def start_micro_batch(self, is_last: bool = False) -> None:
        super().start_micro_batch()
        if is_last and self._group.size > 1:
            self._complete.clear()
            for weight in self.weights.values():
                self._hooks.enter_context(weight.register_post_accumulate_grad_hook(self._send_complete))

    def add_gradient(self) -> None:
        self._hooks.close()
        for bucket in self._buckets[len(self._sent) :]:
            self._add_bucket(bucket)
        if any(weight.grad is not None for weight in self.weights.values()):
            raise RuntimeError("A weight got a gradient after its turn in the backward pass")

    def reduce(self) -> StepGradient:
        if self._group.size > 1:
            for bucket in self._buckets[len(self._sent) :]:
                self._send(bucket)
        while self._sent:
            self._sent.pop().wait()  # on CUDA it is the GPU that waits, and not the host
        return super().reduce()

    def _send_complete(self, weight: Tensor) -> None:
        """Notes that the weight's gradient has arrived, then adds and sends the next buckets that are complete."""
        self._complete.add(weight)
        for bucket in self._buckets[len(self._sent) :]:
            if not all(self.weights[name] in self._complete for name in reversed(bucket)):
                break
            self._add_bucket(bucket)
            self._send(bucket)

    @torch.no_grad()
    def _add_bucket(self, bucket: list[str]) -> None:
        for name, grad in self._take((name, self.weights[name]) for name in bucket).items():
            self._add(self._total[self._spans[name]], grad[None])

    def _send(self, bucket: list[str]) -> None:
        self._sent.append(dist.all_reduce(self._total[self._stretch(bucket)], group=self._group.handle, async_op=True))

    def _own_share(self, flat: Tensor) -> Tensor:
        """Returns this worker's equal part of the sum, since all workers hold all of it. An empty part is one zero."""
        share = flat.tensor_split(self._group.size)[self._group.rank]
        return share if len(share) else flat.new_zeros(1)
