"""Makes a run's outputs those of its best step, under `train.keep: best`."""

from dataclasses import replace

from truetune.runs.checkpoints.store import Checkpoints
from truetune.train.config import TrainerConfig
from truetune.train.state import TrainState, load_state, saved_history
from truetune.train.trainer import Trainer


def needed_checkpoint(checkpoints: Checkpoints, config: TrainerConfig, step: int) -> int | None:
    """Returns the step that a run would keep if it ended at this checkpoint, unless it just keeps the last."""
    return config.criterion.best_step(saved_history(checkpoints.path(step))) if config.train.keep == "best" else None


def load_checkpoint(trainer: Trainer, checkpoints: Checkpoints, step: int) -> None:
    """Gives the trainer the weights of a checkpoint that the run has written. Every worker calls it."""
    trainer.group.wait()  # for the first worker, which writes the checkpoints
    if faults := checkpoints.faults(step, trainer.group):  # the workers start again, from before it
        raise RuntimeError(f"The checkpoint of the kept step, {step}, is damaged: {faults[0]}")
    load_state(trainer, checkpoints.path(step))


def go_back_to_kept(trainer: Trainer, state: TrainState, checkpoints: Checkpoints) -> TrainState:
    """Gives the trainer the weights of the step that is kept, and returns the state as of that step."""
    best = trainer.criterion.best_step(state.history)
    if trainer.settings.keep == "last" or best in (None, state.step):
        return state
    assert best
    load_checkpoint(trainer, checkpoints, best)
    return replace(state, step=best, history=[point for point in state.history if point["step"] <= best])
