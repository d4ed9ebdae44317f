"""One optimizer step, from its packs to the update; and one pass over the validation examples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from truetune.data.examples import Example, Pack, Step
from truetune.data.randomness import key
from truetune.distributed.reducer import StepGradient
from truetune.errors import BadNumbers, quote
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
from truetune.train.schedule import learning_rate
from truetune.train.selection import Criterion

if TYPE_CHECKING:
    from truetune.job.schema import Train

T = TypeVar("T")
ExampleLosses = dict[str, tuple[float, int]]  # by id: the summed loss, and how many tokens or answers that is over
FIRST_LOSS_SCALE = 2.0**16  # in fp16
LOSS_SCALE_PATIENCE = 2000  # steps without an overflow before the scale doubles


@dataclass(frozen=True)
class StepPart:
    """A step's examples as they were run, which may be the model's own answers, and their sums over all workers."""

    step: Step
    sums: MetricSums


@dataclass(frozen=True)
class Backward:
    """A gradient that waits for its update. It is a view of the reducer's memory, which the next step reuses."""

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
    overlaps_sum: bool = False  # with the last backward pass; only if that gives each weight its gradient at one go
    criterion: Criterion = field(default_factory=Criterion)
    before_update: Callable[[], object] = lambda: None  # waits for any thread that is reading the weights

    def __post_init__(self) -> None:
        self.group = self.model.placement.group
        self.sampler: Sampler = ModelSampler(self.model, self.forward)
        self.reducer = self.model.placement.reducer(self.device.kernels, self.packs_per_step, self.settings.exact)
        spares_vectors = self.settings.weight_decay_on == "matrices"
        self.optimizer = AdamW(self.reducer.weights, self.settings.weight_decay, self.settings.betas, spares_vectors)
        self.loss_scale = FIRST_LOSS_SCALE if self.device.precision == "fp16" else 1.0
        self.steps_at_scale = 0
        if self.settings.activation_checkpointing is True:  # not "auto", which a job has settled by now
            self.model.checkpoint_activations()

    def forward_backward(
        self, step: Step, objective: Objective | None = None, earlier: Backward | None = None
    ) -> Backward:
        """Runs this worker's packs, and sums the gradients of all workers' packs. An `earlier` gradient is added.

        `objective` takes the place of the trainer's own. After any sampling, this reads from the device just once, at
        its end. Until then the host only queues work.
        """
        objective = objective or self.objective
        earlier_values = earlier.gradient.flat.clone() if earlier else None
        parts = earlier.parts if earlier else ()
        step = objective.rollout(step, is_training=True)
        self.model.set_training(dropout=not objective.sampling)  # or it wouldn't be the model that answered
        self.reducer.start_step(self.loss_scale)
        divisor = objective.divisor(step)
        objective.start_step(step)
        when = f"{step.number}.{len(parts)}" if parts else step.number  # each call draws its own dropout
        outputs, bounds = [], []
        for pack in step.packs:
            self.device.seed(key("dropout", self.settings.seed, when, pack.index))
            outputs.append(self._run_pack(objective, pack, self.loss_scale / divisor, is_last=pack is step.packs[-1]))
            bounds.append(self.reducer.end_pack())
        self.reducer.run_fillers(lambda: self._run_micro_batch(objective, objective.filler, grad_scale=0.0))
        gradient = self.reducer.reduce()
        if earlier and earlier_values is not None:
            gradient = self.reducer.added(gradient, earlier_values, earlier.gradient.by_weight)
        outputs, (squares, *bounds) = _to_cpu(outputs, [gradient.squares, *bounds])

        own, bad_losses = _add_up(step.packs, outputs)
        sums = self._sum_over_workers(objective, own, bad_losses, divisor, f"Step {step.number}")
        parts = (*parts, StepPart(step, replace(sums, measured=step.measured)))
        if self._has_overflowed(step, bounds) or (earlier and earlier.norm is None):
            return Backward(parts, gradient, norm=None)
        return Backward(parts, gradient, self.reducer.norm(squares))

    def optim_step(self, backward: Backward, lr: float | None = None) -> StepResult:
        """Clips the gradient and updates the weights, by default at the schedule's rate.

        After an fp16 overflow it leaves the weights alone, and halves the loss scale.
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
            lr = learning_rate(self.settings, step.number, self.total_steps)
        if backward.norm is None:
            self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
            return StepResult(sums, lr, None, step)
        return StepResult(sums, lr, self._update(backward.gradient, backward.norm, lr), step)

    def step(self, step: Step) -> StepResult:
        """Takes a whole step: the backward pass, and then the update."""
        return self.optim_step(self.forward_backward(step))

    def evaluate(self, steps: Iterable[Step], after_step: int, by_example: ExampleLosses | None = None) -> MetricSums:
        """Returns the sums over all workers' packs of the validation `steps`. It adds this worker's to `by_example`."""
        self.model.module.eval()
        sums, divisor, bad_losses = MetricSums(), 0, list[Example]()
        for planned in steps:
            step = self.objective.rollout(planned, is_training=False)
            divisor += self.objective.divisor(step)
            self.objective.start_step(step)
            outputs = [self._run_pack(self.objective, pack, grad_scale=None) for pack in step.packs]
            self.reducer.run_fillers(
                lambda: self._run_micro_batch(self.objective, self.objective.filler, grad_scale=None)
            )
            outputs = _to_cpu(outputs)[0]
            own, bad = _add_up(step.packs, outputs)
            if by_example is not None:
                by_example |= step.losses
                for pack, output in zip(step.packs, outputs, strict=True):
                    by_example |= _by_example(pack, output.metrics.get(self.objective.validation_metric, output.losses))
            sums, bad_losses = sums + replace(own, measured=step.measured), bad_losses + bad
        total = self._sum_over_workers(self.objective, sums, bad_losses, divisor, f"Validation after step {after_step}")
        return replace(total, measured=sums.measured)

    def apply(self, step: Step, function: Callable[[Sequence[Example]], T]) -> list[tuple[Sequence[Example], T]]:
        """Returns this worker's micro-batches of a step, each with what a function that runs the model gives."""
        self.model.module.eval()
        results = []
        for examples in (some for pack in step.packs for some in self.objective.micro_batches(pack.examples)):
            self.reducer.start_micro_batch()
            results.append((examples, function(examples)))
        self.reducer.run_fillers(lambda: function(self.objective.filler))
        return results

    def _run_pack(
        self, objective: Objective, pack: Pack, grad_scale: float | None, is_last: bool = False
    ) -> LossOutput:
        outputs, micro_batches = [], list(objective.micro_batches(pack.examples))
        for number, examples in enumerate(micro_batches, 1):
            self.reducer.start_micro_batch(self.overlaps_sum and is_last and number == len(micro_batches))
            outputs.append(self._run_micro_batch(objective, examples, grad_scale))
        return LossOutput.join(outputs)

    def _run_micro_batch(
        self, objective: Objective, examples: Sequence[Example], grad_scale: float | None
    ) -> LossOutput:
        """Returns the losses. With a `grad_scale`, also adds that multiple of their gradient to the step's."""
        prepared = objective.prepare(examples)
        output = objective.loss_and_backward(objective.run(examples, grad_scale), prepared)
        if grad_scale is not None:
            self.reducer.add_gradient()
        return output

    def _has_overflowed(self, step: Step, bounds: Sequence[Tensor]) -> bool:
        """Returns whether a pack on any worker had a gradient out of range. Raises unless fp16 can recover."""
        bad_packs = [
            pack for pack, bound in zip(step.packs, bounds, strict=True) if not self.reducer.is_in_range(bound)
        ]
        if not self.group.any(bad_packs):
            return False
        if self.loss_scale <= 1:
            cause = f"Step {step.number}: a gradient is NaN or over {self.reducer.limit:,.0f}"
            raise self._bad_numbers(cause, [example for pack in bad_packs for example in pack.examples])
        return True

    def _update(self, gradient: StepGradient, norm: float, lr: float) -> float:
        """Clips the step's gradient and applies it. Returns its norm before clipping."""
        rounded = torch.tensor(norm)  # to fp32, in which torch's own clipping computes
        factor = float(self.settings.max_grad_norm / (rounded + 1e-6))
        if self.settings.max_grad_norm and factor < 1:
            gradient.flat.mul_(factor)
        self.before_update()
        self.optimizer.step(gradient.by_weight, lr)
        self.steps_at_scale += 1
        if self.device.precision == "fp16" and self.steps_at_scale == LOSS_SCALE_PATIENCE:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
        return float(rounded)

    def _sum_over_workers(
        self, objective: Objective, own: MetricSums, bad_losses: list[Example], planned: int, when: str
    ) -> MetricSums:
        """Returns the sums of all workers. If something is missing all of them raise, so none is left waiting."""
        total = own.all_reduce(self.group, objective.metrics)
        if total.count == planned:
            return total
        if self.group.any(bad_losses):
            raise self._bad_numbers(f"{when}: a loss is NaN or far too large", bad_losses)
        raise RuntimeError(f"{when}: the workers computed {total.count} losses of {planned} planned")

    def _bad_numbers(self, cause: str, examples: list[Example]) -> BadNumbers:
        ids = sorted(self.group.gather([example.id for example in examples]))
        shown = ", ".join(map(quote, ids[:32])) + (f" and {len(ids) - 32} more" if len(ids) > 32 else "")
        return BadNumbers(
            f"{cause}, on the examples {shown}. The run stopped before it reached the weights. Check those "
            "examples and the base model, or start again with a lower train.learning_rate and another output."
        )


def _to_cpu(outputs: list[LossOutput], more: Sequence[Tensor] = ()) -> tuple[list[LossOutput], list[Tensor]]:
    """Copies the loss outputs and some more tensors to the CPU, in one transfer."""
    tensors = iter(read_together([*(tensor for output in outputs for tensor in output.tensors), *more]))
    return [output.with_tensors(tensors) for output in outputs], list(tensors)


def _add_up(packs: Sequence[Pack], outputs: list[LossOutput]) -> tuple[MetricSums, list[Example]]:
    """Returns the sums of the packs whose losses are sound, and the examples to blame for the others."""
    total, bad_losses = MetricSums(), []
    for pack, output in zip(packs, outputs, strict=True):
        if sums := MetricSums.of(output):
            total += sums
        else:
            bad_losses += _examples_to_blame(pack, output)
    return total, bad_losses


def _by_example(pack: Pack, losses: Tensor) -> ExampleLosses:
    """Returns each example's summed loss and count, if there is a loss for each token or for each example."""
    for counts in ([len(example.targets) for example in pack.examples], [1] * len(pack.examples)):
        if sum(counts) == len(losses):
            parts = zip(pack.examples, losses.double().split(counts), strict=True)
            return {example.id: (float(some.sum()), len(some)) for example, some in parts}
    return {}


def _examples_to_blame(pack: Pack, output: LossOutput) -> list[Example]:
    """Returns the examples with a bad loss where losses are by token, and else all of the pack's."""
    counts = [len(example.targets) for example in pack.examples]
    parts = output.losses.split(counts) if sum(counts) == len(output.losses) else ()
    bad = [each for each, losses in zip(pack.examples, parts, strict=False) if not losses.abs().max() <= MAX_LOSS]
    return bad or list(pack.examples)
