"""Saves and loads all that a resume needs: the trainer's tensors, and how far the loop has come.

Sharded workers each save their own rows. Any number of workers, sharded or not, can load them.
A large file is cut into parts between its tensors, and the first part says how many there are.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file

from truetune.distributed.group import ALONE, Group
from truetune.distributed.shards import fill, own_rows, rows_of
from truetune.errors import TruetuneError
from truetune.model.weights.lora import stored_name
from truetune.storage.location import Location
from truetune.storage.tensor_files import cut_into_parts
from truetune.train.metric_sums import MetricSums
from truetune.train.tensor_rows import Rows, TensorFile
from truetune.train.trainer import Trainer

WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
# Fields of TrainState and MetricSums that have other names in state.json.
STORED_AS = {
    "validation_pending": "owes_validation",
    "epoch_end_pending": "owes_epoch_end",
    "idle_steps": "flat_steps",
    "epoch_sums": "epoch_tally",
    "count": "supervised",
    "metric_units": "term_units",
}
PART_BYTES = 4 * 2**30  # pyarrow can't upload a file above 97.7 GiB, and an upload that fails begins again


@dataclass
class TrainState:
    """How far the loop has come. The data's order and all randomness follow from the step, so neither is stored."""

    step: int = 0  # the last step that was taken
    epoch: int = 0
    lr: float = 0.0
    validation_pending: bool = True  # whether that step is due a validation that hasn't run yet
    epoch_end_pending: bool = False  # whether it ended an epoch that hasn't been reported yet
    epoch_sums: MetricSums = field(default_factory=MetricSums)  # of that step's epoch, up to it
    epoch_seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)  # the metrics of each validation and of each epoch
    idle_steps: int = 0  # how many of the latest steps in a row taught nothing, by the objective's `StopRule`
    # The step's key, in two parts: together they name the weights. Either is empty if the run can't vouch for it.
    setup_key: str = ""  # a hash of the model, the environment and the settings that are the same in every step
    steps_key: str = ""  # a hash of the examples and the rate of each step so far
    validation_key: str = ""  # a hash of what else the validations in `history` depend on
    reused_steps: int = 0  # how many of the steps were taken from another run


@dataclass(frozen=True)
class Snapshot:
    """The contents of this worker's checkpoint files, in CPU memory. Without sharding, they are the whole checkpoint.

    When training on a CPU the tensors are not copied, so the snapshot has to be written before the next update.
    """

    tensors: dict[str, dict[str, torch.Tensor]]  # by file
    state: str | None  # the text of state.json, which only the first worker writes

    @staticmethod
    def of(trainer: Trainer, state: TrainState) -> "Snapshot":
        """Takes a snapshot of the trained weights, the optimizer's moments, the loss scale and the loop's state."""
        group = trainer.model.placement.shard_group
        optimizer = trainer.optimizer
        moments = {f"{name}/{kind}": tensor for name, each in optimizer.state.items() for kind, tensor in each.items()}
        tensors = {
            _shard_name(WEIGHTS, group.rank, group.size): _on_host(optimizer.weights),
            _shard_name(OPTIMIZER, group.rank, group.size): _on_host(moments),
        }
        progress = asdict(state, dict_factory=_stored)
        scaler = {"scale": trainer.loss_scale, "steps_at_scale": trainer.steps_at_scale}
        stored = {"progress": progress, "loss_scaler": scaler, "shards": group.size}
        return Snapshot(tensors, json.dumps(stored, indent=2) if group.leads else None)

    def write(self, folder: Path) -> None:
        """Writes the files into a local folder. A file over PART_BYTES is written in several parts."""
        for name, tensors in self.tensors.items():
            parts = cut_into_parts(tensors.items(), lambda named: named[1].nbytes, PART_BYTES)
            metadata = {"parts": str(len(parts))} if len(parts) > 1 else None
            for number, part in enumerate(parts, 1):
                save_file(dict(part), folder / _part_name(name, number), metadata)
        if self.state:
            (folder / STATE).write_text(self.state)


@dataclass(frozen=True)
class _Overlap:
    """The rows of a weight that are both in a saved shard and held by this worker."""

    first_saved: int  # where they start in the saved shard's tensor
    held: slice  # where they are in this worker's tensor

    def rows(self, key: str, tensor: torch.Tensor) -> Rows:
        """Returns the request to read these rows of the saved tensor `key` into this worker's `tensor`."""
        return Rows(key, self.first_saved, torch.atleast_1d(tensor)[self.held])


@torch.no_grad()
def load_state(trainer: Trainer, folder: Location) -> TrainState:
    """Loads a checkpoint into the trainer, and returns the loop's state. Every worker calls it.

    A sharded worker reads only its own rows. Unsharded workers all need everything, so each downloads a part of a
    remote checkpoint and passes it to the others.
    """
    stored = json.loads((folder / STATE).read_bytes())
    shards = stored.get("shards", 1)
    readers = ALONE if folder.is_local or trainer.model.placement.is_sharded else trainer.group
    for rank in range(shards):
        if overlaps := _overlaps(trainer, rank, shards):
            _load_weights(trainer, folder, _shard_name(WEIGHTS, rank, shards), overlaps, readers)
            _load_moments(trainer, folder, _shard_name(OPTIMIZER, rank, shards), overlaps, readers)
    trainer.loss_scale = stored["loss_scaler"]["scale"]
    trainer.steps_at_scale = stored["loss_scaler"]["steps_at_scale"]
    state = _restored(TrainState, stored["progress"])
    return replace(state, epoch_sums=_restored(MetricSums, state.epoch_sums))


def load_adapter(trainer: Trainer, content: bytes) -> None:
    """Starts the trainer's LoRA from a PEFT adapter's safetensors file, which has been checked against the job."""
    stored = load(content)
    for name, weight in trainer.model.trained.items():
        key = stored_name(name)
        if ".lora_" in name or key in stored:  # the job may train token rows or whole modules that the adapter lacks
            fill(weight, stored[key])


def saved_weights(folder: Location) -> dict[str, Callable[[], torch.Tensor]]:
    """Returns, for each weight in a checkpoint, a function that reads it whole from however many shards it has."""
    shards = json.loads((folder / STATE).read_bytes()).get("shards", 1)
    files: dict[str, list[TensorFile]] = {}
    for rank in range(shards):
        for file in _parts(folder, _shard_name(WEIGHTS, rank, shards)):
            for name in file.entries:
                files.setdefault(name, []).append(file)

    def read(name: str) -> torch.Tensor:
        pieces = [torch.empty(file.entries[name].shape) for file in files[name]]
        for file, piece in zip(files[name], pieces, strict=True):
            file.fill([Rows(name, 0, piece)])
        return torch.cat(pieces) if pieces[0].ndim else pieces[0]

    return {name: partial(read, name) for name in files}


def saved_history(folder: Location) -> list[dict[str, float]]:
    """Returns the metrics of each validation and epoch up to a checkpoint."""
    return json.loads((folder / STATE).read_bytes())["progress"]["history"]


def _on_host(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def _in_text_model(name: str) -> str:
    """Returns a weight's name without `language_model.`, which some checkpoints of release 0.2.0 lack."""
    return name.replace("language_model.", "")


def _stored(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a dataclass's fields under the names that they have in state.json."""
    return {STORED_AS.get(name, name): value for name, value in pairs}


def _restored(kind: Any, stored: dict[str, Any]) -> Any:
    """Makes a dataclass from its stored form. A field that an older checkpoint lacks has its default."""
    names = {STORED_AS.get(each.name, each.name): each.name for each in fields(kind)}
    return kind(**{names[key]: value for key, value in stored.items()})


def _overlaps(trainer: Trainer, rank: int, shards: int) -> dict[str, _Overlap]:
    """Returns, for each weight, the rows that this worker holds and that are in saved shard `rank` of `shards`."""
    overlaps = {}
    for name, weight in trainer.model.trained.items():
        if not weight.ndim:
            overlaps[name] = _Overlap(first_saved=0, held=slice(1))
            continue
        saved = rows_of(len(weight), rank, shards)
        held = own_rows(weight)
        start, stop = max(saved.start, held.start), min(saved.stop, held.stop)
        if start < stop:
            overlaps[name] = _Overlap(
                first_saved=start - saved.start, held=slice(start - held.start, stop - held.start)
            )
    return overlaps


def _load_weights(
    trainer: Trainer, folder: Location, file_name: str, overlaps: dict[str, _Overlap], readers: Group
) -> None:
    """Reads this worker's rows of the weights from one saved shard."""
    weights = trainer.optimizer.weights
    names = {_in_text_model(name): name for name in weights}
    missing = set(overlaps)
    for file in _parts(folder, file_name):
        keys = {name: key for key in file.entries if (name := names.get(_in_text_model(key), "")) in overlaps}
        file.fill([overlaps[name].rows(key, weights[name]) for name, key in keys.items()], readers)
        missing -= set(keys)
    if missing:
        raise TruetuneError(f"{folder}: it has no {min(missing)}. Resume with the release that wrote it.")


def _load_moments(
    trainer: Trainer, folder: Location, file_name: str, overlaps: dict[str, _Overlap], readers: Group
) -> None:
    """Reads this worker's rows of the optimizer's moments, and each weight's count of steps, from one saved shard."""
    optimizer = trainer.optimizer
    names = {_in_text_model(name): name for name in optimizer.weights}
    for file in _parts(folder, file_name):
        wanted = []
        for key in file.entries:
            saved_name, _, kind = key.rpartition("/")
            name = names.get(_in_text_model(saved_name))
            if not name:  # 0.2.0 also saved the moments of a vision tower, which no text can train
                continue
            if kind == "step":  # also for a weight of which this worker has no rows
                wanted.append(Rows(key, 0, optimizer.state_of(name)[kind]))
            elif name in overlaps:
                wanted.append(overlaps[name].rows(key, optimizer.state_of(name)[kind]))
        file.fill(wanted, readers)


def _parts(folder: Location, name: str) -> Iterator[TensorFile]:
    """Yields each part of a checkpoint's file."""
    first = TensorFile(folder / name)
    yield first
    for number in range(2, int(first.metadata.get("parts", 1)) + 1):
        yield TensorFile(folder / _part_name(name, number))


def _part_name(name: str, number: int) -> str:
    """Returns the file name of a part. The first keeps the plain name; the second is weights.part-0002.safetensors."""
    return name if number == 1 else name.replace(".", f".part-{number:04d}.")


def _shard_name(name: str, rank: int, shards: int) -> str:
    """Returns the file name of a worker's shard, such as weights-00001-of-00002.safetensors."""
    return name if shards == 1 else name.replace(".", f"-{rank + 1:05d}-of-{shards:05d}.")
