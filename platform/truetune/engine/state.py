"""All that a resume needs: the learner's tensors, and how far the loop has come."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from truetune.engine.learner import Learner
from truetune.engine.sums import Tally

WEIGHTS, OPTIMIZER, STATE = "weights.safetensors", "optimizer.safetensors", "state.json"


@dataclass
class Progress:
    """The loop's place in the plan. Order and randomness are functions of the step, so neither is stored."""

    step: int = 0  # the last one taken
    epoch: int = 0
    lr: float = 0.0
    owes_validation: bool = True
    owes_epoch_end: bool = False
    epoch_tally: Tally = field(default_factory=Tally)
    epoch_seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)  # each validation and each epoch's end

    @property
    def val_losses(self) -> dict[int, float]:
        """By step."""
        return {int(point["step"]): point["val_loss"] for point in self.history if "val_loss" in point}


def save_state(learner: Learner, progress: Progress, folder: Path) -> None:
    weights = learner.network.trained
    save_file({name: weight.detach().contiguous() for name, weight in weights.items()}, folder / WEIGHTS)
    moments = {
        f"{name}/{kind}": tensor.contiguous()
        for name, weight in weights.items()
        for kind, tensor in learner.optimizer.state.get(weight, {}).items()
    }
    save_file(moments, folder / OPTIMIZER)
    scaler = {"scale": learner.loss_scale, "steps_at_scale": learner.steps_at_scale}
    (folder / STATE).write_text(json.dumps({"progress": asdict(progress), "loss_scaler": scaler}, indent=2))


@torch.no_grad()
def load_state(learner: Learner, folder: Path) -> Progress:
    weights = learner.network.trained
    with safe_open(folder / WEIGHTS, "pt") as file:
        for name, weight in weights.items():
            weight.copy_(file.get_tensor(name))
    with safe_open(folder / OPTIMIZER, "pt") as file:
        for place in file.offset_keys():
            name, _, kind = place.rpartition("/")
            # A copy, or the tensor would keep the file on the disk after its checkpoint is removed.
            learner.optimizer.state[weights[name]][kind] = file.get_tensor(place).to(weights[name].device, copy=True)
    state = json.loads((folder / STATE).read_bytes())
    learner.loss_scale, learner.steps_at_scale = state["loss_scaler"]["scale"], state["loss_scaler"]["steps_at_scale"]
    return Progress(**state["progress"] | {"epoch_tally": Tally(**state["progress"]["epoch_tally"])})
