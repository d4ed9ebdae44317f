"""Ends a GRPO run that has nothing to learn from: one in which all answers to a prompt keep getting one reward."""

from truetune.errors import TruetuneError
from truetune.train.state import TrainState
from truetune.train.trainer import StepResult, Trainer

FLAT_STEPS, FLAT_GROUPS = 20, 160  # in a row, in which GRPO finds no answer better than another; it stops after both
NO_SIGNAL = (
    "every answer to a prompt got the same reward, so there was nothing to learn from. If that reward is high, use "
    "harder prompts. If it is low, fine-tune the model first, add a reward that gives partial credit, or raise "
    "grpo.group_size or grpo.max_new_tokens. The run's rollouts.json in MLflow shows the answers."
)


def count_flat_step(state: TrainState, result: StepResult) -> None:
    state.idle_steps = state.idle_steps + 1 if result.sums.means.get("flat_groups") == 1 else 0


def is_flat_for_too_long(trainer: Trainer, state: TrainState) -> bool:
    return state.idle_steps >= FLAT_STEPS and state.idle_steps * trainer.settings.batch_size >= FLAT_GROUPS


def flat_warnings(trainer: Trainer, state: TrainState) -> list[str]:
    """Warns if GRPO learned nothing, or stopped early, because each prompt's answers all got the same reward."""
    if state.idle_steps == state.step:
        return [f"The model is unchanged: in each step {NO_SIGNAL}"]
    return [
        f"Training ended at step {state.step}: for {state.idle_steps} steps, every answer to a prompt got the "
        "same reward. If it is high, the model has mastered these prompts. If not, start again with a lower "
        "train.learning_rate."
    ] * is_flat_for_too_long(trainer, state)


def refuse_flat_start(trainer: Trainer, state: TrainState) -> None:
    """Raises if the run has been flat since its first step. Later on, there is a trained model to keep."""
    if state.step == state.idle_steps and is_flat_for_too_long(trainer, state):
        raise TruetuneError(f"grpo.rewards: in each of the first {state.step} steps, {NO_SIGNAL}")
