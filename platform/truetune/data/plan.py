"""Which examples make each step and each pack: a pure function of lengths, prefixes and settings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from truetune.data.index import ExampleIndex
from truetune.data.mixture import Part
from truetune.data.packing import balance, computed_tokens, cost, split_into_packs
from truetune.data.randomness import key, mix
from truetune.job.schema import Train

TRAIN_SAMPLE = 64  # how many training examples a job with no validation data is validated on
# What examples share is estimated from this many steps, or from fewer if they would hold more examples than this.
SAMPLED_STEPS = 16
SAMPLED_EXAMPLES = 512
MOST_RECOMPUTED = 0.1  # the share by which the default number of packs may raise a step's computed tokens
Order = Callable[[int], np.ndarray]  # from an epoch's number to its examples' positions, in training order


@dataclass(frozen=True)
class PlannedStep:
    """One optimizer step, as packs of indexed examples. It holds no tokens."""

    number: int  # from 1
    epoch: int  # from 1
    ends_epoch: bool  # also true for the run's last step, even in mid-epoch
    packs: tuple[ExampleIndex, ...]
    source: str = ""  # its manifest's name, in a validation over several

    def packs_of(self, rank: int, workers: int) -> list[int]:
        """Returns the indices of the packs that worker `rank` runs. A pack's result is the same on any worker."""
        return balance([cost(pack) for pack in self.packs], workers)[rank]


@dataclass(frozen=True)
class Plan:
    """The steps of a pass over some examples. Any step can be worked out without the steps before it."""

    examples: ExampleIndex
    batch_size: int
    packs_per_step: int
    total_steps: int
    seed: int | None  # None keeps file order
    mixture: tuple[Part, ...] = ()  # each manifest's part of an epoch; empty if an epoch takes each example once

    @property
    def epoch_size(self) -> int:
        """The number of examples in an epoch, counting any that a mixture repeats."""
        return sum(part.quota for part in self.mixture) or len(self.examples)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.batch_size)

    @property
    def epoch_tokens(self) -> int:
        """The number of tokens in the first epoch. In a mixture, other epochs may differ."""
        return int(self.examples.tokens[self.chosen(1)].sum())

    @property
    def tokens_per_step(self) -> float:
        return self.epoch_tokens / self.steps_per_epoch

    def chosen(self, epoch: int) -> np.ndarray:
        """Returns the positions of the examples that an epoch takes, manifest by manifest, before shuffling."""
        parts = [part.positions(epoch, self.seed) for part in self.mixture]
        return np.concatenate(parts) if parts else np.arange(len(self.examples))

    def order(self, epoch: int) -> np.ndarray:
        """Returns the positions of an epoch's examples, in the order in which they are trained on."""
        order = epoch_order(self.epoch_size, self.seed, epoch)
        return self.chosen(epoch)[order] if self.mixture else order

    def sampled_batches(self) -> list[ExampleIndex]:
        """Returns the examples of a few evenly spaced, full steps of the first epoch."""
        size = min(self.batch_size, self.epoch_size)
        full_steps = self.epoch_size // size
        count = min(full_steps, SAMPLED_STEPS, max(1, SAMPLED_EXAMPLES // size))
        order = self.order(1)
        starts = np.arange(count) * full_steps // count * size
        return [self.examples.take(order[start : start + size]) for start in starts]

    def each_once(self) -> "Plan":
        """Returns a plan with a single pass over the examples that this plan's steps use."""
        if not self.mixture:
            return replace(self, total_steps=min(self.total_steps, self.steps_per_epoch))
        epochs, steps = divmod(self.total_steps, self.steps_per_epoch)
        is_used = np.zeros(len(self.examples), bool)
        is_used[self.order(epochs + 1)[: steps * self.batch_size]] = True
        for epoch in range(min(epochs, max(part.epochs_to_cover for part in self.mixture))):
            is_used[self.chosen(epoch + 1)] = True
        return validation_plan(self.examples.take(np.flatnonzero(is_used)), self)

    def steps(self, first: int = 1, last: int | None = None, order_of: Order | None = None) -> Iterator[PlannedStep]:
        """Yields the steps numbered `first` to `last`, inclusive. Skipping the earlier steps costs nothing.

        `order_of` replaces the method `order`, for a caller that has already shuffled each epoch.
        """
        order = None
        for number in range(first, min(last or self.total_steps, self.total_steps) + 1):
            epochs_done, position = divmod(number - 1, self.steps_per_epoch)
            if order is None or position == 0:
                order = (order_of or self.order)(epochs_done + 1)
            batch = self.examples.take(order[position * self.batch_size : (position + 1) * self.batch_size])
            packs = split_into_packs(batch, min(self.packs_per_step, len(batch)))
            ends_epoch = position + 1 == self.steps_per_epoch or number == self.total_steps
            yield PlannedStep(number, epochs_done + 1, ends_epoch, packs)


@dataclass(frozen=True)
class PlanBySource(Plan):
    """A validation plan for several manifests: one pass in file order, in which no step mixes two manifests."""

    @property
    def steps_per_epoch(self) -> int:
        return self.total_steps

    def steps(self, first: int = 1, last: int | None = None, order_of: Order | None = None) -> Iterator[PlannedStep]:
        done = 0
        for part in self.mixture:
            own = validation_plan(self.examples.take(np.arange(part.first, part.first + part.count)), self)
            own_last = (last or self.total_steps) - done
            if own_last > 0:
                for step in own.steps(max(1, first - done), own_last):
                    number = done + step.number
                    is_last = number == self.total_steps
                    yield PlannedStep(number, epoch=1, ends_epoch=is_last, packs=step.packs, source=part.name)
            done += own.total_steps


def training_plan(
    examples: ExampleIndex, train: Train, pack_tokens: int | None = None, parts: tuple[Part, ...] = ()
) -> Plan:
    """Returns the plan of the training steps. `parts` says how many examples each manifest gives to an epoch.

    On GPUs, `pack_tokens` is the size that a pack should stay within. It is used only if the job leaves out
    train.packs_per_step.
    """
    mixture = parts if any(part.quota != part.count for part in parts) else ()
    seed = train.seed if train.shuffle else None
    plan = Plan(examples, train.batch_size, packs_per_step=1, total_steps=1, seed=seed, mixture=mixture)
    batch_size = min(train.batch_size, plan.epoch_size)
    packs = train.packs_per_step or _default_packs(plan, pack_tokens)
    steps = train.max_steps or train.epochs * plan.steps_per_epoch
    return replace(plan, packs_per_step=min(packs, batch_size), total_steps=steps)


def validation_plan(examples: ExampleIndex | None, training: Plan, parts: tuple[Part, ...] = ()) -> Plan:
    """Returns the plan of one pass over `examples` in file order, with the batch size and packs of `training`.

    If `examples` is None, as for a job with no validation data, the pass is over evenly spaced training examples.
    """
    if examples is None:
        used = [np.arange(part.first, part.first + part.count) for part in training.mixture if part.quota]
        examples = evenly_spaced(
            training.examples.take(np.concatenate(used)) if used else training.examples, TRAIN_SAMPLE
        )
    size, packs = training.batch_size, training.packs_per_step
    if len(parts) > 1:
        return PlanBySource(examples, size, packs, sum(math.ceil(part.count / size) for part in parts), None, parts)
    return Plan(examples, size, packs, math.ceil(len(examples) / size), None)


def evenly_spaced(examples: ExampleIndex, most: int) -> ExampleIndex:
    """Returns up to `most` of the examples, taken at equal intervals."""
    count = min(most, len(examples))
    return examples.take(np.arange(count) * len(examples) // max(count, 1))


def epoch_order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    """Returns the numbers below `count`, shuffled by the seed and the epoch. With no seed, they are in order."""
    positions = np.arange(count, dtype=np.uint64)
    if seed is None:
        return positions
    return np.argsort(mix(positions, key("order", seed, epoch)), kind="stable")


def computed_share(batches: list[ExampleIndex], packs: int) -> float:
    """Estimates the share of the batches' tokens that remain after sharing, if each is split into so many packs."""
    split = [pack for batch in batches for pack in split_into_packs(batch, min(packs, len(batch)))]
    return sum(map(computed_tokens, split)) / sum(int(batch.tokens.sum()) for batch in batches)


def _default_packs(plan: Plan, pack_tokens: int | None) -> int:
    """Returns the default number of packs in a step. It is a power of two, so common worker counts divide it.

    The number doubles while the packs are large. Each pack computes a shared prefix for itself, so the doubling also
    stops before that would add more than MOST_RECOMPUTED to the step's work.
    """
    batch_size = min(plan.batch_size, plan.epoch_size)
    step_tokens = plan.epoch_tokens * batch_size // plan.epoch_size
    batches = plan.sampled_batches() if plan.examples.marks.size else []  # with no marks, nothing is shared

    def computed_in(packs: int) -> float:
        return step_tokens * computed_share(batches, packs) if batches else step_tokens

    packs = 1 if pack_tokens else 2
    computed = computed_in(packs)
    most_computed = (1 + MOST_RECOMPUTED) * computed
    while packs < batch_size and _is_large(computed / packs, packs, pack_tokens):
        computed = computed_in(2 * packs)
        if computed > most_computed:
            break
        packs *= 2
    return packs


def _is_large(tokens: float, packs: int, pack_tokens: int | None) -> bool:
    """Returns whether a step's packs, each of which computes so many `tokens`, are large enough to be halved."""
    if pack_tokens:
        return tokens > pack_tokens
    # On CPUs, use up to 8 packs of at least 256 tokens, since smaller ones would waste time in the gradient sum. Use
    # more only to keep a pack within 4,096 tokens.
    return tokens >= 2 * 256 if packs < 8 else tokens > 4096
