"""A caller's batches as the loop's steps. Each batch is a pack, and a step is a group of them from every worker."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.api.data import IGNORED
from truetune.data.examples import Example, Pack, Step
from truetune.data.plan import TRAIN_SAMPLE
from truetune.distributed.group import ALONE, Group
from truetune.errors import InputError

SHAPES = "(x, y), (x, y, attention_mask), or a dict with input_ids and labels"


@dataclass(frozen=True, kw_only=True)
class Batch(Example):
    """A caller's padded batch, as one example whose targets are the labels that count, row after row."""

    inputs: Tensor  # [B, T]
    mask: Tensor | None  # [B, T]

    @staticmethod
    def of(name: str, inputs: Tensor, labels: Tensor, mask: Tensor | None) -> "Batch":
        tokens = np.append(IGNORED, labels.cpu().numpy())
        return Batch(name, tokens, tokens != IGNORED, inputs=inputs, mask=mask)

    def first_rows(self, count: int) -> "Batch":
        labels = torch.from_numpy(self.tokens[1:]).view(self.inputs.shape)
        mask = None if self.mask is None else self.mask[:count]
        return Batch.of(self.id, self.inputs[:count], labels[:count], mask)


def read_batch(batch: Any, name: str, pad_token_id: int | None) -> Batch:
    if isinstance(batch, Batch):
        return batch
    if isinstance(batch, Mapping) and "input_ids" in batch and "labels" in batch:
        parts: list[Any] = [batch["input_ids"], batch["labels"], batch.get("attention_mask")]
    elif isinstance(batch, Sequence) and len(batch) in (2, 3):
        parts = [*batch, None][:3]
    else:
        raise InputError(f"{name}: it is a {type(batch).__name__} that isn't a batch. Yield {SHAPES}.")
    inputs, labels, mask = parts
    given = parts[: 2 if mask is None else 3]
    if not all(isinstance(part, Tensor) and part.ndim == 2 and part.shape == inputs.shape for part in given):
        found = ", ".join(str(tuple(part.shape)) if isinstance(part, Tensor) else type(part).__name__ for part in given)
        raise InputError(f"{name}: its parts are {found}. Make them tensors of one shape, [batch, length].")
    if labels.is_floating_point():
        raise InputError(f"{name}: its labels are {labels.dtype}. Make them token ids, as integers.")
    if isinstance(batch, Mapping):
        inputs, labels, mask = inputs[:, :-1], labels[:, 1:], None if mask is None else mask[:, :-1]
    labels = labels.long()
    return Batch.of(
        name, inputs, labels if pad_token_id is None else labels.masked_fill(labels == pad_token_id, IGNORED), mask
    )


@dataclass
class Loader:
    """Reads a caller's batches as steps. Every worker makes the same calls, however many batches it has."""

    batches: Iterable[Any]
    name: str
    pad_token_id: int | None
    accumulation: int = 1  # batches of one worker in a step
    group: Group = ALONE
    rows: int = 0  # that this worker has read in its last pass

    def __post_init__(self) -> None:
        if isinstance(self.batches, Iterator) or not (
            isinstance(self.batches, Iterable) or hasattr(self.batches, "__getitem__")
        ):
            raise InputError(f"{self.name}: it can't be read more than once. Pass a DataLoader or a list of batches.")

    def steps_per_epoch(self) -> int:
        """Counts the steps by the longest worker's loader. One with no length is read through to count it."""
        try:
            count = len(self.batches)  # type: ignore[arg-type]
        except TypeError:
            count = sum(1 for _ in self.batches)
        [most] = self.group.combine([count], "MAX")
        return math.ceil(most / self.accumulation)

    def sample(self) -> "Loader":
        """Returns a loader of its first rows, which stand in for validation."""
        kept, room = [], len(range(self.group.rank, TRAIN_SAMPLE, self.group.size))
        for batch in self._read():
            if len(batch.targets) and room:
                kept.append(batch.first_rows(room))
                room -= len(kept[-1].inputs)
            if not room:
                break
        return replace(self, batches=kept)

    def epochs(self, count: int, max_steps: int | None) -> Iterator[Step]:
        """Yields the numbered steps of `count` epochs or, where it is set, of `max_steps`."""
        numbers = itertools.count(1)
        for epoch in itertools.count(1) if max_steps else range(1, count + 1):
            for sampler in (getattr(self.batches, name, None) for name in ("sampler", "batch_sampler")):
                if hasattr(sampler, "set_epoch"):  # or a DistributedSampler would repeat its order
                    sampler.set_epoch(epoch - 1)  # type: ignore[union-attr]
            for step, following in itertools.pairwise(itertools.chain(self.steps(), [None])):
                assert step
                number = next(numbers)
                yield replace(step, number=number, epoch=epoch, ends_epoch=following is None or number == max_steps)
                if number == max_steps:
                    return

    def steps(self) -> Iterator[Step]:
        """Yields one pass of unnumbered steps. Batches with nothing supervised on any worker make no step."""
        rank, workers, batches, found = self.group.rank, self.group.size, self._read(), False
        while True:
            own = list(itertools.islice(batches, self.accumulation))
            packs = [Pack(index * workers + rank, [each]) for index, each in enumerate(own) if len(each.targets)]
            sizes = [sum(each.inputs.numel() for each in own), sum(len(each.targets) for each in own)]
            read, examples, tokens, supervised = self.group.combine([len(own), len(packs), *sizes])
            if not read:
                break
            if supervised:
                found = True
                yield Step(0, 0, False, examples, tokens, supervised, packs)
        if not found:
            raise InputError(
                f"{self.name}: it has no batch with a label that counts. Check that it isn't empty, and that not "
                f"every label is {IGNORED} or pad_token_id."
            )

    def _read(self) -> Iterator[Batch]:
        worker = f" of worker {self.group.rank}" if self.group.size > 1 else ""
        self.rows = 0
        for number, item in enumerate(self.batches, 1):
            batch = read_batch(item, f"{self.name} batch {number}{worker}", self.pad_token_id)
            self.rows += len(batch.inputs)
            yield batch
