"""The Reducer for replicated weights, where every worker holds the whole model."""

import re
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truetune.distributed.group import ALONE, Group
from truetune.distributed.link import others_share
from truetune.distributed.reducer import Reducer, StepGradient
from truetune.kernels.table import Kernels

BUCKET = 2**22  # a bucket is closed once it has this many elements
FEW_WEIGHTS = 2**26  # up to so many, the gradients take too little memory to be worth freeing early


class ReplicatedReducer(Reducer):
    """Adds up this worker's gradients locally, and all-reduces the sum once in each step.

    The weights are divided into buckets. Each is added to the sum as soon as all its gradients have arrived, so a whole
    model's gradient never exists beside the sum. In the worker's last backward pass, the bucket is also sent then. All
    workers send the buckets in one fixed order, which is the order in which a backward pass usually completes them.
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
        self._complete: set[Tensor] = set()  # the weights whose gradient has arrived in this backward pass
        self._added = 0  # how many buckets this backward pass has added to the sum
        self._sends_early = False
        self._hooks = ExitStack()

    def start_step(self, loss_scale: float) -> None:
        super().start_step(loss_scale)
        self._hooks.close()
        for weight in self.weights.values():  # an interrupted backward pass may have left gradients
            weight.grad = None

    @property
    def sent(self) -> float:
        return 2 * others_share(self._group) * self._total.nbytes

    def start_micro_batch(self, is_one_pass: bool = False, is_last: bool = False) -> None:
        super().start_micro_batch()
        self._complete.clear()
        self._added = 0
        self._sends_early = is_last and self._group.size > 1
        if is_one_pass and (self._sends_early or len(self._total) > FEW_WEIGHTS):
            for weight in self.weights.values():
                self._hooks.enter_context(weight.register_post_accumulate_grad_hook(self._add_complete))

    def add_gradient(self) -> None:
        self._hooks.close()
        for bucket in self._buckets[self._added :]:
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

    def _add_complete(self, weight: Tensor) -> None:
        """Notes that the weight's gradient has arrived, then adds the next buckets that are complete."""
        self._complete.add(weight)
        for bucket in self._buckets[self._added :]:
            if not all(self.weights[name] in self._complete for name in reversed(bucket)):
                break
            self._add_bucket(bucket)
            self._added += 1
            if self._sends_early:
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
