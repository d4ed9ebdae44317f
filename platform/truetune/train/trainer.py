"""One optimizer step, and one pass over the validation examples."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from truetune.data.packs import Example, Pack, Step
from truetune.data.plan import Plan
from truetune.data.randomness import key
from truetune.distributed.lockstep import Lockstep
from truetune.distributed.reducer import MAX_TOKEN_LOSS, GradientSum, MetricSums, gather_from_workers, sum_over_workers
from truetune.distributed.sharding import ShardedSum
from truetune.distributed.shards import local
from truetune.errors import TruetuneError, quote
from truetune.job.schema import Train
from truetune.losses.objective import LossOutput, Objective
from truetune.model.device import Device
from truetune.model.forward import Path
from truetune.model.loading import LoadedModel, checkpoint_activations
from truetune.train.adamw import RowwiseAdamW
from truetune.train.device_metrics import DeviceMetrics
from truetune.train.schedule import learning_rate

FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_PATIENCE = 2000  # steps without an overflow before the scale doubles


@dataclass(frozen=True)
class Update:
    tally: MetricSums  # taken before the update
    lr: float
    grad_norm: float | None  # before clipping; None if an fp16 overflow skipped the update


@dataclass(frozen=True)
class Extent:
    """Stands in for a plan where the batches are the caller's own."""

    total_steps: int
    packs_per_step: int


class Trainer:
    """The state that training changes. Every worker holds the same one after every step, or its own shard of it."""

    def __init__(
        self, loaded: LoadedModel, path: Path, objective: Objective, device: Device, train: Train, plan: Plan | Extent
    ) -> None:
        self.loaded, self._path, self._objective = loaded, path, objective
        self._device, self._train, self._total_steps = device, train, plan.total_steps
        self.weights = {name: local(weight) for name, weight in loaded.trained.items()}
        self._weights = list(self.weights.values())
        self._gradient: GradientSum | ShardedSum
        if loaded.sharded and isinstance(plan, Plan):
            self._gradient = ShardedSum(loaded, self.weights, min(plan.batch_size, len(plan.examples)), train.exact)
            self._path = Lockstep(path, loaded, self._gradient)
        else:
            self._gradient = GradientSum(self._weights, plan.packs_per_step, train.exact)
        settings = (self._weights, train.learning_rate, (0.9, 0.999), 1e-8, train.weight_decay)
        self.optimizer = (
            RowwiseAdamW(*settings) if loaded.sharded and train.exact else torch.optim.AdamW(*settings, fused=True)
        )
        if train.activation_checkpointing:
            checkpoint_activations(loaded)
        self.gauges = (
            DeviceMetrics(loaded, device) if device.torch_device.type == "cuda" and isinstance(plan, Plan) else None
        )
        self._scales_loss = device.precision == "fp16"
        self.loss_scale = FIRST_LOSS_SCALE if self._scales_loss else 1.0
        self.steps_at_scale = 0

    def update(self, step: Step) -> Update:
        self.loaded.model.train()
        tally, bad_losses, bad_gradients = MetricSums(), list[Example](), list[Example]()
        if isinstance(self._gradient, ShardedSum):
            self._gradient.loss_scale = self.loss_scale
        for pack in step.packs:
            self._device.seed(key("dropout", self._train.seed, step.number, pack.index))
            scores = self._path.run(pack.examples, self._objective, self.loss_scale / step.supervised)
            if not self._gradient.add_pack(self.loss_scale):
                bad_gradients += pack.examples
            if part := MetricSums.of(scores):
                tally += part
            else:
                bad_losses += _culprits(pack, scores)
        self._keep_company(training=True)
        tally = _total(tally, step.supervised, bad_losses, f"Step {step.number}")
        rate = learning_rate(self._train, step.number, self._total_steps)

        if any(sum_over_workers([len(bad_gradients)])):
            if self.loss_scale <= 1:
                cause = f"a gradient is NaN or over {self._gradient.limit:,.0f}"
                raise _bad_numbers(f"Step {step.number}", cause, bad_gradients)
            self._gradient.discard()
            self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
            return Update(tally, rate, None)
        return Update(tally, rate, self._apply(rate))

    def evaluate(self, steps: Iterable[Step], after_step: int) -> MetricSums:
        self.loaded.model.eval()
        tally, supervised, bad = MetricSums(), 0, list[Example]()
        for step in steps:
            supervised += step.supervised
            for pack in step.packs:
                scores = self._path.run(pack.examples, self._objective, None)
                if part := MetricSums.of(scores):
                    tally += part
                else:
                    bad += _culprits(pack, scores)
            self._keep_company(training=False)
        return _total(tally, supervised, bad, f"Validation after step {after_step}")

    def _keep_company(self, training: bool) -> None:
        if isinstance(self._path, Lockstep):
            self._path.keep_company(training)

    def _apply(self, rate: float) -> float:
        norm = self._gradient.finish()
        if self._train.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self._weights, self._train.max_grad_norm, norm)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps_at_scale += 1
        if self._scales_loss and self.steps_at_scale == LOSS_SCALE_PATIENCE:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
        return float(norm)


def _culprits(pack: Pack, scores: LossOutput) -> list[Example]:
    """The examples that made a pack's loss bad."""
    parts = scores.losses.split([len(example.targets) for example in pack.examples])
    bad = [e for e, losses in zip(pack.examples, parts, strict=True) if not losses.abs().max() <= MAX_TOKEN_LOSS]
    return bad or list(pack.examples)


def _total(own: MetricSums, planned: int, bad: list[Example], when: str) -> MetricSums:
    """The tally of all workers. They all reach the same verdict, so none is left waiting for another."""
    total = own.over_workers()
    if total.supervised != planned:  # a pack with a bad loss isn't counted
        if any(sum_over_workers([len(bad)])):
            raise _bad_numbers(when, "a loss is NaN or far too large", bad)
        raise RuntimeError(f"{when}: the workers saw {total.supervised} supervised tokens of {planned} planned")
    return total


def _bad_numbers(when: str, cause: str, examples: list[Example]) -> TruetuneError:
    ids = sorted(gather_from_workers([example.id for example in examples]))
    shown = ", ".join(map(quote, ids[:32])) + (f" and {len(ids) - 32} more" if len(ids) > 32 else "")
    return TruetuneError(
        f"{when}: {cause}, on the examples {shown}. The run stopped before it reached the weights. "
        "Check those examples and the base model, or start again with a lower train.learning_rate and another output."
    )
