"""One optimizer step, from its packs to the update; and one pass over the validation examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from truetune.data.examples import Example, Pack, Step
from truetune.data.randomness import key
from truetune.distributed.reducer import StepGradient
from truetune.distributed.shards import local
from truetune.errors import BadNumbers, TruetuneError, quote
from truetune.kernels.transfer import read_together
from truetune.losses.objective import LossOutput, Objective
from truetune.model.device import Device
from truetune.model.forward.contract import Forward
from truetune.model.sampling.contract import Sampler
from truetune.model.sampling.sampler import ModelSampler
from truetune.model.weights.loading import LoadedModel
from truetune.train.adamw import AdamW
from truetune.train.device_metrics import DeviceMetrics
from truetune.train.metric_sums import MAX_LOSS, MetricSums
from truetune.train.schedule import Schedule
from truetune.train.selection import Criterion

if TYPE_CHECKING:
    from truetune.job.schema import Train

T = TypeVar("T")
# By example id: the summed loss, and the number of tokens or answers in that sum.
ExampleLosses = dict[str, tuple[float, int]]
FIRST_LOSS_SCALE = 2.0**16  # fp16 multiplies the loss by a scale, so that small gradients don't round to zero
LOSS_SCALE_PATIENCE = 2000  # steps without an overflow before the scale doubles


@dataclass(frozen=True)
class StepPart:
    """One call of `forward_backward`: the step as it was run, with any sampled answers, and all workers' sums."""

    step: Step
    sums: MetricSums
    own_losses: Sequence[ExampleLosses] = ()  # of each of this worker's packs, unless the model wrote the answers


@dataclass(frozen=True)
class Backward:
    """The result of `forward_backward`: a gradient that `optim_step` has yet to apply.

    The gradient is a view of the reducer's memory, so the next backward pass overwrites it.
    """

    parts: tuple[StepPart, ...]  # one for each call of `forward_backward` that has added to it
    gradient: StepGradient
    norm: float | None  # None after an fp16 overflow, when the gradient is of no use


@dataclass(frozen=True)
class StepResult:
    """What an optimizer step has done."""

    sums: MetricSums  # of all workers, from before the update
    lr: float
    grad_norm: float | None  # before clipping; None if an fp16 overflow skipped the update
    step: Step  # as it was run: with the model's own answers, if it wrote them


@dataclass
class Trainer:
    """Trains a model a step at a time. Every worker makes the same calls, each with its own packs of the step."""

    model: LoadedModel
    forward: Forward
    objective: Objective
    device: Device
    settings: "Train"
    total_steps: int
    packs_per_step: int
    device_metrics: DeviceMetrics | None = None
    # Whether a backward pass gives each weight its whole gradient at once, so that it can be summed during the pass.
    is_one_pass: bool = False
    criterion: Criterion = field(default_factory=Criterion)
    before_update: Callable[[], object] = lambda: None  # waits for any thread that is reading the weights
    given_sampler: Sampler | None = None  # in place of one with the default cache
    recomputed: int | None = None  # how many layers activation checkpointing computes again; None is all of them
    epoch_steps: tuple[int, int] | None = None  # as `Schedule` has them; None takes the whole run for one epoch

    def __post_init__(self) -> None:
        self.group = self.model.placement.group
        self.schedule = Schedule(self.settings, self.total_steps, self.epoch_steps or (self.total_steps,) * 2)
        self.sampler: Sampler = self.given_sampler or ModelSampler(self.model, self.forward)
        self.reducer = self.model.placement.reducer(self.device.kernels, self.packs_per_step, self.settings.exact)
        spares_vectors = self.settings.weight_decay_on == "matrices"
        rounding = self.device.kernels.store_rounded if self.settings.moments == "bf16" else None
        self.optimizer = AdamW(
            self.reducer.weights, self.settings.weight_decay, self.settings.betas, spares_vectors, rounding
        )
        self.loss_scale = FIRST_LOSS_SCALE if self.device.precision == "fp16" else 1.0
        self.steps_at_scale = 0
        if self.settings.activation_checkpointing is True or self.recomputed:
            self.model.checkpoint_activations(self.recomputed)
        self.objective.passes = self
        self._start: list[Tensor] = []

    def keep_start(self) -> None:
        """Copies the trained weights as they are now, for `at_start`."""
        self._start = [local(weight).detach().clone() for weight in self.model.trained.values()]

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """During the block, the model has the weights that `keep_start` has copied."""
        self.before_update()
        self._swap_with_start()
        try:
            yield
        finally:
            self._swap_with_start()

    @torch.no_grad()
    def _swap_with_start(self) -> None:
        self.model.placement.release()
        for weight, other in zip(map(local, self.model.trained.values()), self._start, strict=True):
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)

    def forward_backward(
        self, step: Step, objective: Objective | None = None, earlier: Backward | None = None
    ) -> Backward:
        """Runs this worker's packs forward and backward, and returns the gradient summed over all workers' packs.

        `objective` replaces the trainer's own for this call. The gradient of `earlier`, a previous call in the same
        step that has been `set_aside`, is added to the result.

        Apart from any sampling, this reads from the device only once, at its end. Until then the CPU just queues work.
        """
        objective = objective or self.objective
        return self._backward(objective.rollout(step, is_training=True), objective, earlier)

    def _backward(self, step: Step, objective: Objective, earlier: Backward | None = None) -> Backward:
        """Does what `forward_backward` does, on a step that has been through the objective's `rollout`."""
        parts = earlier.parts if earlier else ()
        # An on-policy loss must see the same model that sampled.
        self.model.set_training(dropout=not objective.sampling)
        self.reducer.start_step(self.loss_scale)
        divisor = objective.divisor(step)
        objective.start_step(step)
        when = f"{step.number}.{len(parts)}" if parts else step.number  # each call draws its own dropout
        outputs = []
        bounds = []  # for each pack, a bound on its gradient's elements, to check for overflow
        for pack in step.packs:
            self.device.seed(key("dropout", self.settings.seed, when, pack.index))
            outputs.append(self._run_pack(objective, pack, self.loss_scale / divisor, is_last=pack is step.packs[-1]))
            bounds.append(self.reducer.end_pack())
        self.reducer.run_fillers(lambda: self._run_micro_batch(objective, objective.filler, grad_scale=0.0))
        gradient = self.reducer.reduce()
        if earlier:
            gradient = self.reducer.added(gradient, earlier.gradient)
        outputs, (squares, *bounds) = _to_cpu(outputs, [gradient.squares, *bounds])

        own, bad_losses = _add_up(step.packs, outputs)
        failures = [output.failure for output in outputs if output.failure]
        sums = self._sum_over_workers(objective, own, bad_losses, divisor, f"Step {step.number}", failures)
        own_losses = [] if objective.sampling else _example_losses(objective, step.packs, outputs)
        parts = (*parts, StepPart(step, replace(sums, measured=step.measured), own_losses))
        if self._has_overflowed(step, bounds) or (earlier and earlier.norm is None):
            return Backward(parts, gradient, norm=None)
        return Backward(parts, gradient, self.reducer.norm(squares))

    def set_aside(self, backward: Backward) -> Backward:
        """Returns a copy of a gradient that the next call of `forward_backward` won't overwrite."""
        return replace(backward, gradient=self.reducer.copied(backward.gradient))

    def optim_step(self, backward: Backward, lr: float | None = None) -> StepResult:
        """Clips the gradient and updates the weights, by default at the schedule's rate.

        After an fp16 overflow it leaves the weights alone, and halves the loss scale. If the objective asks for several
        updates from one batch, it makes the others too, each with a gradient of its own.
        """
        steps = [part.step for part in backward.parts]
        step = replace(
            steps[0],
            tokens=sum(each.tokens for each in steps),
            supervised=sum(each.supervised for each in steps),
            packs=[pack for each in steps for pack in each.packs],
        )
        sums = sum((part.sums for part in backward.parts[1:]), backward.parts[0].sums)
        if lr is None:
            lr = self.schedule.rate(step.number)
        self.objective.check_step(sums.means)
        norm = self._update(backward, lr, step.number)
        for _ in range(1, self.objective.updates):
            again = self._backward(steps[0], self.objective)
            self._update(again, lr, step.number)
            if (clipped := again.parts[0].sums.means.get("clipped")) is not None:  # the first update clips nothing
                sums = replace(sums, measured={**sums.measured, "clipped": (clipped, 1)})
        return StepResult(sums, lr, norm, step)

    def step(self, step: Step) -> StepResult:
        """Takes a whole step: the backward pass, and then the update."""
        return self.optim_step(self.forward_backward(step))

    def evaluate(
        self,
        steps: Iterable[Step],
        after_step: int,
        by_example: ExampleLosses | None = None,
        objective: Objective | None = None,
    ) -> MetricSums:
        """Runs the validation `steps`, and returns the sums over all workers. Every worker calls it.

        `after_step` is the last training step, for error messages. If `by_example` is given, the loss of each of this
        worker's examples is added to it. `objective` replaces the trainer's own.
        """
        objective = objective or self.objective
        self.model.module.eval()
        sums = MetricSums()
        divisor = 0
        bad_losses: list[Example] = []
        for planned in steps:
            step = objective.rollout(planned, is_training=False)
            divisor += objective.divisor(step)
            objective.start_step(step)
            outputs = [self._run_pack(objective, pack, grad_scale=None) for pack in step.packs]
            self.reducer.run_fillers(lambda: self._run_micro_batch(objective, objective.filler, grad_scale=None))
            outputs, _ = _to_cpu(outputs)
            own, bad = _add_up(step.packs, outputs)
            if by_example is not None:
                by_example |= step.losses
                for of_pack in _example_losses(objective, step.packs, outputs):
                    by_example |= of_pack
            sums += replace(own, measured=step.measured)
            bad_losses += bad
        total = self._sum_over_workers(objective, sums, bad_losses, divisor, f"Validation after step {after_step}")
        return replace(total, measured=sums.measured)

    def apply(self, step: Step, function: Callable[[Sequence[Example]], T]) -> list[tuple[Sequence[Example], T]]:
        """Calls `function` on each of this worker's micro-batches of a step, and returns each with its result.

        `function` may run the model, which is in eval mode. Every worker calls this, to keep sharded workers in step.
        """
        self.model.module.eval()
        results = []
        for pack in step.packs:
            for examples in self.objective.micro_batches(pack.examples):
                self.reducer.start_micro_batch()
                results.append((examples, function(examples)))
        self.reducer.run_fillers(lambda: function(self.objective.filler))
        return results

    def _run_pack(
        self, objective: Objective, pack: Pack, grad_scale: float | None, is_last: bool = False
    ) -> LossOutput:
        """Runs each micro-batch of a pack, and returns their losses. `is_last` marks this worker's last pack."""
        outputs = []
        micro_batches = list(objective.micro_batches(pack.examples))
        for number, examples in enumerate(micro_batches, 1):
            is_one_pass = self.is_one_pass and grad_scale is not None
            self.reducer.start_micro_batch(is_one_pass, is_last and number == len(micro_batches))
            outputs.append(self._run_micro_batch(objective, examples, grad_scale))
        return LossOutput.join(outputs)

    def _run_micro_batch(
        self, objective: Objective, examples: Sequence[Example], grad_scale: float | None
    ) -> LossOutput:
        """Returns a micro-batch's losses. With a `grad_scale`, adds their gradient times that to the step's."""
        prepared = objective.prepare(examples)
        output = objective.loss_and_backward(objective.run(examples, grad_scale), prepared)
        if output.metrics.keys() != set(objective.metrics):
            raise RuntimeError(f"The objective declares the metrics {objective.metrics}, but gave {[*output.metrics]}")
        if grad_scale is not None:
            self.reducer.add_gradient()
        return output

    def _has_overflowed(self, step: Step, bounds: Sequence[Tensor]) -> bool:
        """Returns whether a pack on any worker had a gradient that is NaN or too large.

        Raises BadNumbers instead if there is no fp16 loss scale left to lower.
        """
        bad_packs = [
            pack for pack, bound in zip(step.packs, bounds, strict=True) if not self.reducer.is_in_range(bound)
        ]
        if not self.group.any(bad_packs):
            return False
        if self.loss_scale <= 1:
            cause = f"Step {step.number}: a gradient is NaN or over {self.reducer.limit:,.0f}"
            raise self._bad_numbers(cause, [example for pack in bad_packs for example in pack.examples])
        return True

    def _update(self, backward: Backward, lr: float, number: int) -> float | None:
        """Clips a gradient and applies it. Returns its norm before clipping, or None after an fp16 overflow."""
        if backward.norm is None:
            self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
            return None
        gradient = backward.gradient
        rounded = torch.tensor(backward.norm)  # to fp32, in which torch's own clipping computes
        factor = float(self.settings.max_grad_norm / (rounded + 1e-6))
        if self.settings.max_grad_norm and factor < 1:
            gradient.flat.mul_(factor)
        self.before_update()
        self.optimizer.step(gradient.by_weight, lr, number)
        self.steps_at_scale += 1
        if self.device.precision == "fp16" and self.steps_at_scale == LOSS_SCALE_PATIENCE:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
        return float(rounded)

    def _sum_over_workers(
        self,
        objective: Objective,
        own: MetricSums,
        bad_losses: list[Example],
        planned: int,
        when: str,
        failures: Sequence[TruetuneError] = (),
    ) -> MetricSums:
        """Returns the sums over all workers, after checking that they hold the `planned` number of losses.

        A pack with a bad loss is missing from its worker's sums. Then all workers raise, so none is left waiting.
        """
        total = own.all_reduce(self.group, objective.metrics)
        if total.count == planned:
            return total
        if everyones := self.group.gather(list(failures)):
            raise failures[0] if failures else everyones[0]  # its own has the traceback
        if self.group.any(bad_losses):
            raise self._bad_numbers(f"{when}: a loss is NaN or far too large", bad_losses)
        raise RuntimeError(f"{when}: the workers computed {total.count} losses of {planned} planned")

    def _bad_numbers(self, cause: str, examples: list[Example]) -> BadNumbers:
        """Returns an error that names the examples to blame, gathered from all workers."""
        ids = sorted(self.group.gather([example.id for example in examples]))
        shown = ", ".join(map(quote, ids[:32]))
        if len(ids) > 32:
            shown += f" and {len(ids) - 32} more"
        in_fp32 = " Some models overflow fp16: try train.precision=fp32." if self.device.precision == "fp16" else ""
        return BadNumbers(
            f"{cause}, on the examples {shown}. The run stopped before it reached the weights. Check those "
            f"examples and the base model, or start again with a lower train.learning_rate and another output.{in_fp32}"
        )


def _to_cpu(outputs: list[LossOutput], more: Sequence[Tensor] = ()) -> tuple[list[LossOutput], list[Tensor]]:
    """Copies the loss outputs and some more tensors to the CPU, in one transfer."""
    tensors = iter(read_together([*(tensor for output in outputs for tensor in output.tensors), *more]))
    return [output.with_tensors(tensors) for output in outputs], list(tensors)


def _add_up(packs: Sequence[Pack], outputs: list[LossOutput]) -> tuple[MetricSums, list[Example]]:
    """Returns the sums of the packs whose losses are finite and sane, and the examples to blame in other packs."""
    total = MetricSums()
    bad_losses = []
    for pack, output in zip(packs, outputs, strict=True):
        if sums := MetricSums.of(output):
            total += sums
        else:
            bad_losses += _examples_to_blame(pack, output)
    return total, bad_losses


def _example_losses(objective: Objective, packs: Sequence[Pack], outputs: list[LossOutput]) -> list[ExampleLosses]:
    """Returns, for each pack, its examples' values of the loss that a validation reports."""
    losses = [output.metrics.get(objective.validation_metric, output.losses) for output in outputs]
    return list(map(_by_example, packs, losses))


def _by_example(pack: Pack, losses: Tensor) -> ExampleLosses:
    """Splits a pack's losses by example, and returns each example's sum and count.

    There may be a loss for each supervised token, or for each example. With any other number, the result is empty.
    """
    for counts in ([len(example.targets) for example in pack.examples], [1] * len(pack.examples)):
        if sum(counts) == len(losses):
            parts = zip(pack.examples, losses.double().split(counts), strict=True)
            return {example.id: (float(some.sum()), len(some)) for example, some in parts}
    return {}


def _examples_to_blame(pack: Pack, output: LossOutput) -> list[Example]:
    """Returns the examples that made a pack's loss bad. If they can't be told apart, returns the whole pack."""
    counts = [len(example.targets) for example in pack.examples]
    if sum(counts) != len(output.losses):
        return list(pack.examples)
    parts = zip(pack.examples, output.losses.split(counts), strict=True)
    bad = [example for example, losses in parts if not losses.abs().max() <= MAX_LOSS]  # `>` would miss NaN
    return bad or list(pack.examples)
