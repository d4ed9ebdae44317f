"""All that a resume needs: the learner's tensors, and how far the loop has come.

Sharded workers each save their own rows. Any number of workers, sharded or not, can load them.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import EllipsisType

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from truetune.distributed.reducer import MetricSums
from truetune.distributed.shards import own_rows, rows_of
from truetune.storage.location import Location
from truetune.train.trainer import Trainer

WEIGHTS, OPTIMIZER, STATE = "weights.safetensors", "optimizer.safetensors", "state.json"
Rows = slice | EllipsisType


@dataclass
class TrainState:
    """The loop's place in the plan. Order and randomness are functions of the step, so neither is stored."""

    step: int = 0  # the last one taken
    epoch: int = 0
    lr: float = 0.0
    owes_validation: bool = True
    owes_epoch_end: bool = False
    epoch_tally: MetricSums = field(default_factory=MetricSums)
    epoch_seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)  # each validation and each epoch's end

    @property
    def val_losses(self) -> dict[int, float]:
        """By step."""
        return {int(point["step"]): point["val_loss"] for point in self.history if "val_loss" in point}

    @property
    def best_step(self) -> int | None:
        """The earliest step with the lowest validation loss. Step 0 doesn't count, since it is never saved."""
        losses = self.val_losses
        return min(filter(None, losses), key=losses.__getitem__, default=None)


def save_state(trainer: Trainer, progress: TrainState, folder: Path) -> None:
    """This worker's files. Unless the network is sharded, those are all there are."""
    rank, shards = (dist.get_rank(), dist.get_world_size()) if trainer.loaded.sharded else (0, 1)
    weights = {name: weight.detach().contiguous() for name, weight in trainer.weights.items()}
    save_file(weights, folder / _file(WEIGHTS, rank, shards))
    moments = {
        f"{name}/{kind}": tensor.contiguous()
        for name, weight in trainer.weights.items()
        for kind, tensor in trainer.optimizer.state.get(weight, {}).items()
    }
    save_file(moments, folder / _file(OPTIMIZER, rank, shards))
    if rank == 0:
        scaler = {"scale": trainer.loss_scale, "steps_at_scale": trainer.steps_at_scale}
        state = {"progress": asdict(progress), "loss_scaler": scaler, "shards": shards}
        (folder / STATE).write_text(json.dumps(state, indent=2))


@torch.no_grad()
def load_state(trainer: Trainer, folder: Location) -> TrainState:
    state = json.loads((folder / STATE).read_bytes())
    shards = state.get("shards", 1)
    for rank in range(shards):
        if not (overlaps := {name: rows for name, *rows in _overlaps(trainer, rank, shards)}):
            continue
        with (folder / _file(WEIGHTS, rank, shards)).local_copy() as path, safe_open(path, "pt") as file:
            for name, (theirs, ours) in overlaps.items():
                trainer.weights[name][ours] = file.get_slice(name)[theirs]
        with (folder / _file(OPTIMIZER, rank, shards)).local_copy() as path, safe_open(path, "pt") as file:
            for place in file.offset_keys():
                name, _, kind = place.rpartition("/")
                weight = trainer.weights[name]
                moments = trainer.optimizer.state[weight]
                if kind not in moments:  # for a weight of which this worker has no rows, too
                    moments[kind] = weight.new_zeros(() if kind == "step" else weight.shape)
                if kind == "step":
                    moments[kind].copy_(file.get_tensor(place))
                elif name in overlaps:
                    theirs, ours = overlaps[name]
                    moments[kind][ours] = file.get_slice(place)[theirs]
    trainer.loss_scale, trainer.steps_at_scale = state["loss_scaler"]["scale"], state["loss_scaler"]["steps_at_scale"]
    return TrainState(**state["progress"] | {"epoch_tally": MetricSums(**state["progress"]["epoch_tally"])})


def _overlaps(trainer: Trainer, rank: int, shards: int) -> Iterator[tuple[str, Rows, Rows]]:
    """The rows of each weight that a saved shard and this worker both hold: where in that, and where in ours."""
    for name, weight in trainer.loaded.trained.items():
        if not weight.ndim:
            yield name, ..., ...
            continue
        theirs, ours = rows_of(len(weight), rank, shards), own_rows(weight)
        if (first := max(theirs.start, ours.start)) < (last := min(theirs.stop, ours.stop)):
            yield name, slice(first - theirs.start, last - theirs.start), slice(first - ours.start, last - ours.start)


def _file(name: str, rank: int, shards: int) -> str:
    return name if shards == 1 else name.replace(".", f"-{rank + 1:05d}-of-{shards:05d}.")
