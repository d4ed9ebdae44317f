"""Validates the model as it is saved. Rounding to 16 bits can undo a good part of a short run."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from truetune.data.examples import Example, Step
from truetune.errors import BadNumbers
from truetune.export.merge.quantisation import (
    DENSE,
    DEQUANTISED,
    QUANTISATION,
    Quantisation,
    better_merge,
    merge_losses,
)
from truetune.export.trained import fp32_weights, shipped_dtype
from truetune.job.model_files import ModelFiles
from truetune.model.forward.contract import ForwardOutput
from truetune.model.forward.layer_by_layer import layer_by_layer
from truetune.model.weights.architecture import layers_of, text_body
from truetune.model.weights.loading import LoadedModel
from truetune.model.weights.shipping import merge_and_round, merge_quantised, quantised_weights
from truetune.storage.location import Location
from truetune.train.loop import Validation
from truetune.train.state import TrainState
from truetune.train.trainer import Trainer

FIGURES = ("loss", "perplexity", "accuracy", "reward_margin")  # each is reported if the objective has it
MOST_AT_ONCE = 512  # micro-batches that wait between two layers, each on a thread
BYTES_PER_STATE = 32  # to allow for each number of a waiting token: a few fp32 copies, and as much again to compute in


def validate_as_shipped(
    trainer: Trainer,
    base: ModelFiles,
    state: TrainState,
    steps: Validation,
    task_metrics: Callable[[], dict[str, float]] = dict,
) -> dict[str, float]:
    """Returns the validation figures of the model as it is saved, such as `shipped_loss`, or {} if there are none.

    It rounds the trainer's weights in place, so training can't go on afterwards. Under QLoRA the figures are the better
    merge's, and `dense_loss` and `dequantised_loss` are added. Nothing is sampled then, since that would rebuild every
    layer for each token.
    """
    model = trainer.model
    dtype = shipped_dtype(base)
    is_quantised = model.sizes.is_quantised
    if dtype == torch.float32 and not is_quantised:
        return as_trained(state, is_quantised)
    if trainer.objective.validates_with_start or (is_quantised and trainer.objective.sampling):
        return {}
    if not merge_and_round(model, dtype, fp32_weights(model, base)):
        return {}
    found = {}
    merges = [DENSE, DEQUANTISED] if is_quantised else [DENSE]
    for merge in merges:
        with suppress(BadNumbers):  # the run is done, and its files are written
            if is_quantised:
                means = _evaluate_by_layer(trainer, steps(), state.step, merge_quantised(model, dtype, merge == DENSE))
            else:
                means = trainer.evaluate(steps(), state.step).means
            found[merge] = means | {"loss": means[trainer.objective.validation_metric]}
    if not found:
        return {}
    losses = {f"{merge}_loss": means["loss"] for merge, means in found.items() if is_quantised}
    best = found[better_merge(merge_losses(losses)) if is_quantised else DENSE]
    figures = {name: best[name] for name in FIGURES if name in best} | ({} if is_quantised else task_metrics())
    return {f"shipped_{name}": value for name, value in figures.items()} | losses


def _evaluate_by_layer(
    trainer: Trainer, steps: Iterable[Step], after_step: int, free_weights: Callable[[], None]
) -> dict[str, float]:
    """Validates a model whose layers make their weights on demand, and returns the means.

    As many micro-batches as memory allows go through each layer together, so that its weights are made once for all.
    """
    device, objective = trainer.device, trainer.objective
    layers = list(layers_of(text_body(trainer.model.module)))
    most_tokens = device.free_bytes() / (BYTES_PER_STATE * trainer.model.sizes.width)
    outputs: deque[ForwardOutput] = deque()

    def computed_ahead() -> Iterator[Step]:
        rest = iter(steps)
        while True:
            wave: list[Step] = []
            batches: list[Sequence[Example]] = []
            for step in rest:
                wave.append(step)
                batches += [some for pack in step.packs for some in objective.micro_batches(pack.examples)]
                if len(batches) >= MOST_AT_ONCE or sum(each.tokens for each in wave) >= most_tokens:
                    break
            if not wave:
                return
            passes = [partial(objective.run, some, None) for some in batches]
            outputs.extend(layer_by_layer(passes, layers, device.torch_device, free_weights))
            yield from wave

    with_outputs: Any = copy.copy(objective)
    with_outputs.run = lambda *_: outputs.popleft()
    return trainer.evaluate(computed_ahead(), after_step, objective=with_outputs).means


def as_trained(state: TrainState, is_quantised: bool) -> dict[str, float]:
    """Returns the last validation's figures as `shipped_*`, for a model that is saved exactly as it was trained."""
    last = next(point for point in reversed(state.history) if "val_loss" in point)
    figures = {f"shipped_{name.removeprefix('val_')}": last[name] for name in last if name.startswith("val_")}
    return figures | ({f"{DEQUANTISED}_loss": last["val_loss"]} if is_quantised else {})


def note_quantisation(model: LoadedModel, figures: dict[str, float], adapter: Location) -> None:
    """Adds to a QLoRA adapter which base it is to be merged into. `figures` are `validate_as_shipped`'s."""
    if sources := [source for each in quantised_weights(model) for source in each.sources]:
        losses = merge_losses(figures)
        note = Quantisation(
            merge_into=better_merge(losses),
            val_loss=losses,
            tensors={source.name: source.transposed for source in sources},
        )
        (adapter / QUANTISATION).write_atomically(note.model_dump_json(indent=2).encode())
