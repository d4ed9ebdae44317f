"""One optimizer step, from its packs to the update; and one pass over the validation examples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from truetune.data.examples import Example, Pack, Step
from truetune.data.randomness import key
from truetune.distributed.group import Group
from truetune.errors import TruetuneError, quote
from truetune.losses.objective import LossOutput, Objective
from truetune.model.device import Device
from truetune.model.forward import Forward
from truetune.model.loading import LoadedModel
from truetune.train.adamw import AdamW
from truetune.train.device_metrics import DeviceMetrics
from truetune.train.metric_sums import MAX_LOSS, MetricSums
from truetune.train.schedule import learning_rate

if TYPE_CHECKING:
    from truetune.job.schema import Train

FIRST_LOSS_SCALE = 2.0**16  # in fp16
LOSS_SCALE_PATIENCE = 2000  # steps without an overflow before the scale doubles


@dataclass(frozen=True)
class StepResult:
    sums: MetricSums  # of all workers, from before the update
    lr: float
    grad_norm: float | None  # before clipping; None if an fp16 overflow skipped the update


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

    def __post_init__(self) -> None:
        self.group = Group.world()
        self.reducer = self.model.placement.reducer(self.device.kernels, self.packs_per_step, self.settings.exact)
        self.optimizer = AdamW(self.reducer.weights, self.settings.weight_decay)
        self.loss_scale = FIRST_LOSS_SCALE if self.device.precision == "fp16" else 1.0
        self.steps_at_scale = 0
        if self.settings.activation_checkpointing:
            self.model.checkpoint_activations()

    def step(self, step: Step) -> StepResult:
        """Runs this worker's packs, sums the gradients of all workers' packs, and updates the weights."""
        self.model.module.train()
        self.reducer.start_step(self.loss_scale)
        divisor, when = self.objective.divisor(step), f"Step {step.number}"
        sums, bad_losses, bad_gradients = MetricSums(), list[Example](), list[Example]()
        for pack in step.packs:
            self.device.seed(key("dropout", self.settings.seed, step.number, pack.index))
            sums += self._run_pack(pack, bad_losses, grad_scale=self.loss_scale / divisor)
            if not self.reducer.pack_is_in_range():
                bad_gradients += pack.examples
        self.reducer.run_fillers(lambda: self._run_micro_batch(self.objective.filler, grad_scale=0.0))
        sums = self._sum_over_workers(sums, divisor, bad_losses, when)
        lr = learning_rate(self.settings, step.number, self.total_steps)
        if not self.group.any(bad_gradients):
            return StepResult(sums, lr, self._update(lr))
        if self.loss_scale <= 1:
            raise self._bad_numbers(f"{when}: a gradient is NaN or over {self.reducer.limit:,.0f}", bad_gradients)
        self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
        return StepResult(sums, lr, None)

    def evaluate(self, steps: Iterable[Step], after_step: int) -> MetricSums:
        """Returns the sums over all workers' packs of the validation `steps`."""
        self.model.module.eval()
        sums, divisor, bad_losses = MetricSums(), 0, list[Example]()
        for step in steps:
            divisor += self.objective.divisor(step)
            for pack in step.packs:
                sums += self._run_pack(pack, bad_losses, grad_scale=None)
            self.reducer.run_fillers(lambda: self._run_micro_batch(self.objective.filler, grad_scale=None))
        return self._sum_over_workers(sums, divisor, bad_losses, f"Validation after step {after_step}")

    def _run_pack(self, pack: Pack, bad_losses: list[Example], grad_scale: float | None) -> MetricSums:
        """Returns the pack's sums. If a loss is bad they are empty, and its examples are added to `bad_losses`."""
        outputs = []
        for examples in self.objective.micro_batches(pack.examples):
            self.reducer.start_micro_batch()
            outputs.append(self._run_micro_batch(examples, grad_scale))
        output = LossOutput.join(outputs)
        sums = MetricSums.of(output)
        if sums is None:
            bad_losses += _examples_to_blame(pack, output)
        return sums or MetricSums()

    def _run_micro_batch(self, examples: Sequence[Example], grad_scale: float | None) -> LossOutput:
        """Returns the losses. With a `grad_scale`, also adds that multiple of their gradient to the step's."""
        prepared = self.objective.prepare(examples)
        output = self.objective.loss_and_backward(self.forward(examples, grad_scale), prepared)
        if grad_scale is not None:
            self.reducer.add_gradient()
        return output

    def _update(self, lr: float) -> float:
        """Clips the step's gradient and applies it. Returns its norm before clipping."""
        norm = self.reducer.reduce()
        if self.settings.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.reducer.weights.values(), self.settings.max_grad_norm, norm)
        self.optimizer.step(lr)
        self.steps_at_scale += 1
        if self.device.precision == "fp16" and self.steps_at_scale == LOSS_SCALE_PATIENCE:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
        return float(norm)

    def _sum_over_workers(self, own: MetricSums, planned: int, bad_losses: list[Example], when: str) -> MetricSums:
        """Returns the sums of all workers. If something is missing all of them raise, so none is left waiting."""
        total = own.all_reduce(self.group, self.objective.metrics)
        if total.count == planned:
            return total
        if self.group.any(bad_losses):
            raise self._bad_numbers(f"{when}: a loss is NaN or far too large", bad_losses)
        raise RuntimeError(f"{when}: the workers computed {total.count} losses of {planned} planned")

    def _bad_numbers(self, cause: str, examples: list[Example]) -> TruetuneError:
        ids = sorted(self.group.gather([example.id for example in examples]))
        shown = ", ".join(map(quote, ids[:32])) + (f" and {len(ids) - 32} more" if len(ids) > 32 else "")
        return TruetuneError(
            f"{cause}, on the examples {shown}. The run stopped before it reached the weights. Check those "
            "examples and the base model, or start again with a lower train.learning_rate and another output."
        )


def _examples_to_blame(pack: Pack, output: LossOutput) -> list[Example]:
    """Returns the examples with a bad loss where losses are by token, and else all of the pack's."""
    counts = [len(example.targets) for example in pack.examples]
    parts = output.losses.split(counts) if sum(counts) == len(output.losses) else ()
    bad = [each for each, losses in zip(pack.examples, parts, strict=False) if not losses.abs().max() <= MAX_LOSS]
    return bad or list(pack.examples)
