"""Teacher log-probabilities for distillation, from a live model or from the top-k cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example
from truetune.data.top_k import TopKFormat
from truetune.distributed.placement import Placement
from truetune.kernels.logits import IDENTITY
from truetune.kernels.transfer import to_device
from truetune.model.device import Device
from truetune.model.forward.contract import Forward, ForwardOutput


@dataclass(frozen=True)
class TeacherLogprobs:
    """What a teacher predicts at S supervised tokens, at the temperature of distillation."""

    logprobs: Tensor  # [S, V]; or, with `ids`, [S, K + 1], where the last column pools all other tokens
    ids: Tensor | None  # [S, K], the likeliest first
    losses: Tensor  # [S], the teacher's own cross-entropy
    vocabulary: int  # V: how many token ids, from 0, both the teacher and the student have


# A teacher's output for a micro-batch, as a function. Its arguments are a slice of the micro-batch's supervised tokens
# and the student's vocabulary size.
TeacherOutput = Callable[[slice, int], TeacherLogprobs]
TeacherLogits = Callable[[slice], Tensor]  # the same for a live teacher's logits[S, V], which may be in 16 bits


@dataclass(frozen=True)
class LiveTeacher:
    """A frozen model that runs beside the student."""

    forward: Forward
    placement: Placement
    ends: tuple[int, ...] = ()  # the student's stop token and then the teacher's own, if they differ
    metrics = ()

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        return self.forward.micro_batches(examples)

    def __call__(self, examples: Sequence[Example], temperature: float) -> TeacherOutput:
        """Runs the teacher's layers on the examples. The returned function runs its head on one chunk of tokens."""
        output = self._run(examples)
        return lambda rows, vocabulary: _logprobs(output, rows, vocabulary, temperature, self.ends)

    def logits(self, examples: Sequence[Example]) -> TeacherLogits:
        """Does what a call does, but the returned function gives the logits as they are."""
        output = self._run(examples)
        return lambda rows: _logits(output, rows, self.ends)

    def _run(self, examples: Sequence[Example]) -> ForwardOutput:
        self.placement.release()  # frees the weights that were gathered for the previous micro-batch
        return self.forward(examples)

    def encode_top_k(self, examples: Sequence[Example], temperature: float, format: TopKFormat) -> Iterator[bytes]:
        """Runs the teacher, and yields each example's top-k log-probabilities as bytes for `CachedTeacher`."""
        for some in self.micro_batches(examples):
            output = self.forward(some)
            records = np.empty(len(output.targets), format.record)
            for rows in output.chunks():
                teacher = _logprobs(output, rows, format.vocabulary, temperature, self.ends)
                top, ids = teacher.logprobs.topk(format.top_k)
                rest, _ = pool_the_rest(teacher.logprobs, ids)
                fields = {"ids": ids, "log_probs": top.half(), "log_rest": rest, "loss": teacher.losses}
                for name, values in fields.items():
                    records[name][rows] = values.cpu().numpy()
            ends = np.cumsum([len(example.targets) for example in some])
            yield from map(format.encode, some, np.split(records, ends[:-1]))


@dataclass(frozen=True)
class CachedTeacher:
    """Stands in for a teacher model, by reading the top-k log-probabilities that are attached to each example."""

    format: TopKFormat
    device: Device
    metrics = ("top_k_mass",)

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        yield examples

    def __call__(self, examples: Sequence[Example], temperature: float) -> TeacherOutput:
        """Decodes the examples' cache entries. `temperature` is unused, since the cache was made at that one."""
        records = np.concatenate([self.format.decode(example) for example in examples])

        def read(rows: slice, vocabulary: int) -> TeacherLogprobs:
            def field(name: str, dtype: type = np.float32) -> Tensor:
                return to_device(records[name][rows].astype(dtype), self.device.torch_device)

            stored = torch.cat([field("log_probs"), field("log_rest")[:, None]], -1)
            logprobs = stored.log_softmax(-1)  # renormalises them, since rounding to 16 bits has changed their sum
            return TeacherLogprobs(logprobs, field("ids", np.int64), field("loss"), self.format.vocabulary)

        return read


Teacher = LiveTeacher | CachedTeacher


@torch.no_grad()
def _logits(output: ForwardOutput, rows: slice, ends: tuple[int, ...]) -> Tensor:
    """Runs the teacher's head on the supervised tokens `rows`. The logits become fp32 only if they must be changed.

    The probabilities of the teacher's stop tokens, `ends[1:]`, are moved to the student's stop token, `ends[0]`.
    """
    if output.head.transform == IDENTITY and not ends[1:]:
        return output.head(output.hidden[rows])
    logits = output.logits(rows)
    for own in ends[1:]:
        logits[:, ends[0]] = torch.logaddexp(logits[:, ends[0]], logits[:, own])
        logits[:, own] = logits.amin(-1)  # not minus infinity, which would make a reverse KL infinite
    return logits


def _logprobs(
    output: ForwardOutput, rows: slice, vocabulary: int, temperature: float, ends: tuple[int, ...]
) -> TeacherLogprobs:
    """Returns the teacher's log-probabilities at the supervised tokens `rows`, over the first `vocabulary` ids."""
    logits = _logits(output, rows, ends).float()
    losses = torch.nn.functional.cross_entropy(logits, output.targets[rows], reduction="none")
    soft = logits[:, :vocabulary] / temperature
    return TeacherLogprobs(soft.log_softmax(-1), None, losses, soft.shape[-1])


def pool_the_rest(values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Pools all tokens outside `ids[S, K]` into one class, overwriting the logits `values[S, V]`.

    Returns the pooled logit[S], which is their logsumexp, and each token's share[S, V] of the pool. Taking one minus
    the probability of `ids` would be simpler, but rounds to zero when a model is confident.
    """
    values.scatter_(-1, ids, torch.finfo(values.dtype).min / 2)
    largest = values.amax(-1)
    totals = values.sub_(largest[:, None]).exp_().sum(-1)
    return largest + totals.log(), values.div_(totals[:, None])
