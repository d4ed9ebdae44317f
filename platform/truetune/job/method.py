"""What an objective declares about itself, so that no other code has to ask which objective is running.

An objective's section in `schema.py` returns its `Method`. This module imports neither torch nor pydantic.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from truetune.job.model_head import ModelHead

Better = Literal["higher", "lower"]
Directions = Mapping[str, Better | None]  # which way each metric is better; None if neither way is


@dataclass(frozen=True)
class Rates:
    """A method's default learning rates."""

    lora: float
    every_weight: float


@dataclass(frozen=True)
class Episodes:
    """What replies to the model's answers, and for how long. Each function is named as file.py:function."""

    tools: tuple[str, ...] = ()
    env: str | None = None
    max_turns: int = 8
    max_reply: int = 10_000  # characters


@dataclass(frozen=True)
class Rollouts:
    """How the model writes the answers that it trains on."""

    section: str  # the job's section with these settings, for messages and pins
    max_new_tokens: int
    per_prompt: int = 1
    rewards: Sequence[str] = ()  # scorers, named as in eval.metrics
    answer: str | None = None  # a pattern that picks out the part of an answer that they score
    episodes: Episodes | None = None
    takes_server: bool = False  # whether the loss corrects for a sampler that isn't the trainer's own


@dataclass(frozen=True)
class Alarm:
    """A warning for a run in which a validation metric rises by more than `rise` over its value at step 0."""

    metric: str
    rise: float
    message: str


@dataclass(frozen=True)
class Method:
    """An objective's declaration. The defaults are those of supervised fine-tuning."""

    objective: str  # the `Objective` subclass that computes the loss, as module:Class
    title: str = ""  # what the model card calls the loss, such as DPO

    # What it needs.
    # Answers to imitate; chosen and rejected ones; ones that are each good or bad; or none.
    rows: Literal["targets", "pairs", "feedback", "prompts"] = "targets"
    head: ModelHead | None = None  # in place of the one that gives the next token
    teacher: Any = None  # the `Source` of a model that runs beside the one in training
    needs_start_logprobs: bool = False  # each answer's log-probability under the model before step 1
    needs_start_model: bool = False  # that model itself, for answers that aren't known beforehand
    rollouts: Rollouts | None = None
    functions: Mapping[str, str] = field(default_factory=dict)  # the user's file.py:function, by its key in the job
    rates: Rates = Rates(lora=2e-4, every_weight=2e-5)
    takes_own_loss: bool = False  # whether a Session's `loss=` can take the objective's place

    # What it reports.
    metrics: Directions = field(default_factory=dict)  # what a validation has besides loss, perplexity and accuracy
    headline: Literal["loss", "reward"] = "loss"  # under "reward", the loop's validation loss is minus the reward
    accuracy_name: str = "token_accuracy"  # what people see the share of `LossOutput.correct` called
    unshown: Collection[str] = ()  # figures that a report leaves out, since they would repeat another or mislead
    highlights: Mapping[str, str] = field(default_factory=dict)  # shares to show early, each with a sentence for {}
    alarm: Alarm | None = None
    stop_reason: str = ""  # ends "stopped early ...", if the objective has a `StopRule`

    @property
    def answers_per_prompt(self) -> int:
        return self.rollouts.per_prompt if self.rollouts else 1

    def shown(self, figures: Mapping[str, float]) -> dict[str, float]:
        """Returns the loop's figures under the names that people see, in logs, in MLflow and in train.best_by."""
        renamed = {}
        for name, value in figures.items():
            if self.headline == "reward" and name.startswith("val_loss"):
                renamed[name.replace("val_loss", "val_reward", 1)] = 0 - value  # `-value` could give minus zero
            elif name in ("accuracy", "val_accuracy"):
                renamed[name.replace("accuracy", self.accuracy_name)] = value
            else:
                renamed[name] = value
        return renamed

    def headline_of(self, figures: Mapping[str, float]) -> float:
        """Returns the value that a run is judged by, from one of its summary's validations."""
        return 0 - figures["loss"] if self.headline == "reward" else figures["loss"]


FINE_TUNING = Method("truetune.losses.cross_entropy:CrossEntropy", takes_own_loss=True)
