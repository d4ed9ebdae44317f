"""Which examples make each step and each pack: a pure function of lengths, prefixes and settings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truetune.data.index import EMPTY, ExampleIndex
from truetune.data.mixture import Part, Stage
from truetune.data.packing import balance, computed_tokens, cost, split_into_packs
from truetune.data.randomness import digest, key, mix
from truetune.errors import InputError
from truetune.job.schema import Train

TRAIN_SAMPLE = 64  # how many training examples a job with no validation data is validated on
# What examples share is estimated from this many steps, or from fewer if they would hold more examples than this.
SAMPLED_STEPS = 16
SAMPLED_EXAMPLES = 512
MOST_RECOMPUTED = 0.1  # the share by which the default number of packs may raise a step's computed tokens
IMAGES_IN_A_STEP = 2  # at the least: rows that share an image stay together in runs of up to this share of a step
MOST_CHECKED_EPOCHS = 1000  # for one that has only forgotten rows
Order = Callable[[int], np.ndarray]  # from an epoch's number to its examples' positions, in training order


@dataclass(frozen=True)
class PlannedBatch:
    """The examples of one optimizer step. It has none if all of its rows have been forgotten."""

    number: int  # from 1
    epoch: int  # from 1, and on through the stages
    ends_epoch: bool  # also true for the run's last step, even in mid-epoch
    positions: np.ndarray  # in the plan's `examples`
    content: str  # a hash of the epoch and the examples, which with the plan's settings decide the packs


@dataclass(frozen=True)
class PlannedStep:
    """One optimizer step, as packs of indexed examples. It holds no tokens."""

    number: int
    epoch: int
    ends_epoch: bool
    packs: tuple[ExampleIndex, ...]
    content: str = ""
    source: str = ""  # its manifest's name, in a validation over several
    order: tuple[int, ...] = ()  # its examples' positions in the token tables, in the order that the epoch has them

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
    stages: tuple[Stage, ...] = ()  # each manifest's part of an epoch; empty if an epoch takes each slot once
    stage_epochs: int = 1  # of each stage but the last, which goes on until `total_steps`
    slots: np.ndarray | None = None  # as `SplitIndex.slots`

    def parts(self, epoch: int = 1) -> Stage:
        """Returns the parts of the stage that an epoch is in."""
        if not self.stages:
            count = len(self.examples if self.slots is None else self.slots)
            return (Part("", 0, count, count),)
        return self.stages[min((epoch - 1) // self.stage_epochs, len(self.stages) - 1)]

    def epoch_size(self, epoch: int = 1) -> int:
        """Returns the number of slots in an epoch, counting any that a mixture repeats."""
        return sum(part.quota for part in self.parts(epoch))

    def steps_in(self, epoch: int = 1) -> int:
        """Returns the number of steps in a whole epoch."""
        return math.ceil(self.epoch_size(epoch) / self.batch_size)

    @property
    def first_epochs(self) -> list[int]:
        """The first epoch of each stage."""
        return [1 + stage * self.stage_epochs for stage in range(len(self.stages) or 1)]

    def steps_before(self, epoch: int) -> int:
        """Returns the number of steps in all the epochs before this one."""
        *earlier, last = [first for first in self.first_epochs if first <= epoch]
        return self.stage_epochs * sum(map(self.steps_in, earlier)) + (epoch - last) * self.steps_in(last)

    def epoch_of(self, step: int) -> int:
        """Returns the epoch that a step is in."""
        first = max(each for each in self.first_epochs if self.steps_before(each) < step)
        return first + (step - 1 - self.steps_before(first)) // self.steps_in(first)

    def ends_epoch(self, step: int) -> bool:
        return step in (self.total_steps, self.steps_before(self.epoch_of(step) + 1))

    @property
    def epochs(self) -> float:
        """The run's length in epochs, over all its stages."""
        last = self.epoch_of(self.total_steps)
        return last - 1 + (self.total_steps - self.steps_before(last)) / self.steps_in(last)

    @property
    def epoch_steps(self) -> tuple[int, int]:
        """The numbers of steps in the first epoch and in the last, each taken whole."""
        return self.steps_in(1), self.steps_in(self.epoch_of(self.total_steps))

    def epoch_tokens(self, epoch: int = 1) -> int:
        return int(self.examples.tokens[_filled(self.chosen(epoch))].sum())

    @property
    def tokens_per_step(self) -> float:
        """The mean over a stage's first epoch, in the stage where that is highest."""
        return max(self.epoch_tokens(epoch) / self.steps_in(epoch) for epoch in self.first_epochs)

    def in_slots(self, slots: np.ndarray) -> np.ndarray:
        """Returns the position of the example in each of these slots, or EMPTY."""
        return slots if self.slots is None else self.slots[slots]

    def chosen(self, epoch: int) -> np.ndarray:
        """Returns the positions of the examples that an epoch takes, manifest by manifest, before shuffling."""
        return self.in_slots(np.concatenate([part.positions(epoch, self.seed) for part in self.parts(epoch)]))

    def order(self, epoch: int) -> np.ndarray:
        """Returns the positions of an epoch's examples in the order of training, with EMPTY for each placeholder."""
        order = self.chosen(epoch)[epoch_order(self.epoch_size(epoch), self.seed, epoch)]
        if self.seed is None or not self.examples.first_image.any():
            return order
        images = np.append(self.examples.first_image, np.uint64(0))[order]  # the last stands for EMPTY
        return order[in_runs(images, max(1, self.batch_size // IMAGES_IN_A_STEP), key("runs", self.seed, epoch))]

    def sampled_batches(self) -> list[ExampleIndex]:
        """Returns the examples of a few evenly spaced, full steps of the first epoch."""
        order = self.order(1)
        size = min(self.batch_size, len(order))
        full_steps = len(order) // size
        count = min(full_steps, SAMPLED_STEPS, max(1, SAMPLED_EXAMPLES // size))
        starts = np.arange(count) * full_steps // count * size
        batches = [self.examples.take(_filled(order[start : start + size])) for start in starts]
        return list(filter(None, batches)) or [self.examples.take(_filled(order)[:size])]

    def first_visits(self) -> "Plan":
        """Returns a plan that has each example once: in the step that first trains on it."""
        last = self.first_epochs[-1]
        covered = last + max(part.epochs_to_cover for part in self.parts(last))
        return replace(FirstVisits(**vars(self)), total_steps=min(self.total_steps, self.steps_before(covered)))

    def batches(self, first: int = 1, last: int | None = None, order_of: Order | None = None) -> Iterator[PlannedBatch]:
        """Yields the examples of the steps `first` to `last`, inclusive. Skipping the earlier steps costs nothing.

        `order_of` replaces the method `order`, for a caller that has already shuffled each epoch.
        """
        last = min(last or self.total_steps, self.total_steps)
        if first > last:
            return
        for epoch in range(self.epoch_of(first), self.epoch_of(last) + 1):
            order = (order_of or self.order)(epoch)
            before, end = self.steps_before(epoch), self.steps_before(epoch + 1)
            for number in range(max(first, before + 1), min(last, end) + 1):
                start = (number - 1 - before) * self.batch_size
                positions = _filled(order[start : start + self.batch_size])
                content = digest(epoch, self.examples.content_of(positions))
                yield PlannedBatch(number, epoch, number in (end, self.total_steps), positions, content)

    def steps(self, first: int = 1, last: int | None = None, order_of: Order | None = None) -> Iterator[PlannedStep]:
        """Yields `batches`, each cut into its packs."""
        for batch in self.batches(first, last, order_of):
            examples = self.examples.take(batch.positions)
            packs = split_into_packs(examples, min(self.packs_per_step, len(examples)))
            yield PlannedStep(
                batch.number, batch.epoch, batch.ends_epoch, packs, batch.content, order=tuple(examples.rows.tolist())
            )


@dataclass(frozen=True)
class FirstVisits(Plan):
    """A training plan with every slot emptied whose example has come before. So no later step changes an earlier."""

    def order(self, epoch: int) -> np.ndarray:
        order = super().order(epoch)
        is_first = np.zeros(len(order), bool)
        is_first[np.unique(order, return_index=True)[1]] = True
        return np.where(is_first & (self._first_epoch_of[order] == epoch), order, EMPTY)

    @cached_property
    def _first_epoch_of(self) -> np.ndarray:
        """The first epoch that takes each example. One more entry at the end stands for EMPTY."""
        epochs = np.zeros(len(self.examples) + 1, int)
        for epoch in range(self.epoch_of(self.total_steps), 0, -1):
            epochs[self.chosen(epoch)] = epoch
        return epochs


@dataclass(frozen=True)
class PlanBySource(Plan):
    """A validation plan for several manifests: one pass in file order, in which no step mixes two manifests."""

    def steps_in(self, epoch: int = 1) -> int:
        return self.total_steps

    def steps(self, first: int = 1, last: int | None = None, order_of: Order | None = None) -> Iterator[PlannedStep]:
        done = 0
        for part in self.parts():
            own = validation_plan(self.examples.take(np.arange(part.first, part.first + part.count)), self)
            own_last = (last or self.total_steps) - done
            if own_last > 0:
                for step in own.steps(max(1, first - done), own_last):
                    number = done + step.number
                    yield replace(step, number=number, ends_epoch=number == self.total_steps, source=part.name)
            done += own.total_steps


def training_plan(
    examples: ExampleIndex,
    train: Train,
    pack_tokens: int | None = None,
    stages: tuple[Stage, ...] = (),
    slots: np.ndarray | None = None,
) -> Plan:
    """Returns the plan of the training steps. `stages` says how many slots each manifest gives to an epoch.

    On GPUs, `pack_tokens` is the size that a pack should stay within. It is used only if the job leaves out
    train.packs_per_step. That default follows from the first stage alone, so a later stage changes no earlier step.
    """
    if len(stages) == 1 and all(part.quota == part.count for part in stages[0]):
        stages = ()
    seed = train.seed if train.shuffle else None
    plan = Plan(examples, train.batch_size, 1, 1, seed, stages, train.epochs, slots)
    plan = replace(plan, total_steps=train.max_steps or plan.steps_before(len(plan.first_epochs) * train.epochs + 1))
    _refuse_forgotten_epochs(plan)
    packs = train.packs_per_step or _default_packs(plan, pack_tokens)
    return replace(plan, packs_per_step=min(packs, train.batch_size, plan.epoch_size()))


def _refuse_forgotten_epochs(plan: Plan) -> None:
    """Raises if an epoch has nothing but placeholders."""
    if plan.slots is None:
        return
    last = plan.epoch_of(plan.total_steps)
    for epoch in sorted({*range(1, min(last, MOST_CHECKED_EPOCHS)), last}):
        taken = plan.order(epoch)[: (plan.total_steps - plan.steps_before(epoch)) * plan.batch_size]
        if not len(_filled(taken)):
            raise InputError(
                f"data.train: every row of epoch {epoch} has been forgotten. Leave out that part of the run."
            )


def validation_plan(examples: ExampleIndex | None, training: Plan, parts: Stage = ()) -> Plan:
    """Returns the plan of one pass over `examples` in file order, with the batch size and packs of `training`.

    If `examples` is None, as for a job with no validation data, the pass is over a sample of the first stage.
    """
    if examples is None:
        used = [np.arange(part.first, part.first + part.count) for part in training.parts() if part.quota]
        positions = training.in_slots(np.concatenate(used))
        sample = _filled(positions[_spaced(len(positions), TRAIN_SAMPLE)])
        examples = training.examples.take(sample if len(sample) else _filled(positions)[:TRAIN_SAMPLE])
    size, packs = training.batch_size, training.packs_per_step
    if len(parts) > 1:
        return PlanBySource(examples, size, packs, sum(math.ceil(part.count / size) for part in parts), None, (parts,))
    return Plan(examples, size, packs, math.ceil(len(examples) / size), None)


def _filled(positions: np.ndarray) -> np.ndarray:
    return positions[positions != EMPTY]


def _spaced(count: int, most: int) -> np.ndarray:
    """Returns up to `most` of the numbers below `count`, at equal intervals."""
    taken = min(most, count)
    return np.arange(taken) * count // max(taken, 1)


def evenly_spaced(examples: ExampleIndex, most: int) -> ExampleIndex:
    """Returns up to `most` of the examples, taken at equal intervals."""
    return examples.take(_spaced(len(examples), most))


def epoch_order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    """Returns the numbers below `count`, shuffled by the seed and the epoch. With no seed, they are in order."""
    positions = np.arange(count, dtype=np.uint64)
    if seed is None:
        return positions
    return np.argsort(mix(positions, key("order", seed, epoch)), kind="stable")


def in_runs(images: np.ndarray, longest: int, seed: int) -> np.ndarray:
    """Returns a shuffled order of rows in which up to `longest` rows with the same image are next to each other.

    Only rows of one step can share an image's tokens. `images` has a hash of each row's image, or 0 if it has none.
    """
    by_image = np.argsort(images, kind="stable")
    ordered = images[by_image]
    rank = np.arange(len(images)) - np.searchsorted(ordered, ordered)  # among the rows with the same image
    runs = np.cumsum((rank % longest == 0) | (ordered == 0))
    return by_image[np.argsort(mix(runs.astype(np.uint64), seed), kind="stable")]


def computed_share(batches: list[ExampleIndex], packs: int) -> float:
    """Estimates the share of the batches' tokens that remain after sharing, if each is split into so many packs."""
    split = [pack for batch in batches for pack in split_into_packs(batch, min(packs, len(batch)))]
    return sum(map(computed_tokens, split)) / sum(int(batch.tokens.sum()) for batch in batches)


def _default_packs(plan: Plan, pack_tokens: int | None) -> int:
    """Returns the default number of packs in a step. It is a power of two, so common worker counts divide it.

    The number doubles while the packs are large. Each pack computes a shared prefix for itself, so the doubling also
    stops before that would add more than MOST_RECOMPUTED to the step's work.
    """
    batch_size = min(plan.batch_size, plan.epoch_size())
    step_tokens = plan.epoch_tokens() * batch_size // len(_filled(plan.chosen(1)))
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
