"""What is known of a job's data once every row has passed its checks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from truetune.data.images.cache import ImageCache
from truetune.data.index import SplitIndex
from truetune.data.plan import Plan
from truetune.data.teacher_cache import Environment, FilledPart, TeacherCache
from truetune.evaluation.task import Task
from truetune.job.schema import Split, Train
from truetune.preflight.tasks import RunTasks

# "start" takes each training example once, for the log-probabilities of the model before step 1.
PlanName = Literal["train", "start", "val"]


@dataclass(frozen=True)
class RunImages:
    paths: dict[str, str] = field(default_factory=dict)  # of every image that the run reads, by its hash
    caches: dict[str, ImageCache] = field(default_factory=dict)  # for each model whose tower is frozen, by its section


@dataclass(frozen=True)
class CheckedData:
    """The examples of each split, the plans that read them, and what the checks have found."""

    train: Train  # with the defaults that follow from the data's size
    indexes: dict[Split, SplitIndex]
    seen_val_rows: int  # how many validation rows are left out, since their prompts were trained on
    inherited_prompts: list[str]  # hashes, in hex, of validation prompts that earlier runs trained the model on
    training: Plan
    validation: Plan
    warnings: list[str]
    notes: list[str]  # for the user, on what the run does without being asked
    caches: dict[Split, TeacherCache]  # under distill.top_k
    teacher_ends: tuple[int, ...]  # the student's stop token and then the teacher's own, if they differ
    # Token ids whose rows are trained: new tokens, and under LoRA any stop token that the base model doesn't stop on.
    trained_tokens: tuple[int, ...]
    tasks: RunTasks
    needs_start_logprobs: bool
    policy_task: Task | None  # if the model writes the answers that it trains on
    whole_logit_copies: float  # how many fp32 copies of a whole example's logits the loss holds
    images: RunImages
    cache_environments: list[Environment] = field(default_factory=list)  # those that `caches` were computed in

    def with_filled_caches(self, filled: Mapping[tuple[Split, int], FilledPart]) -> "CheckedData":
        """Returns the data with the teacher's entries in each example's `content`. `filled` has the caches' parts."""

        def taught(plan: Plan, split: Split) -> Plan:
            cache = self.caches[split]
            parts = [filled[split, number] for number in cache.parts]
            return replace(plan, examples=cache.with_entries(plan.examples, parts))

        environments = {repr(part.environment): part.environment for part in filled.values()}
        return replace(
            self,
            training=taught(*self.plans["train"]),
            validation=taught(*self.plans["val"]),
            cache_environments=list(environments.values()),
        )

    @property
    def plans(self) -> dict[PlanName, tuple[Plan, Split]]:
        """Every pass that the run makes over its data, each with the split that it reads."""
        plans: dict[PlanName, tuple[Plan, Split]] = {"train": (self.training, "train")}
        if self.needs_start_logprobs:
            plans["start"] = self.training.first_visits(), "train"
        plans["val"] = self.validation, "val" if "val" in self.indexes else "train"
        return plans

    @property
    def validated(self) -> SplitIndex:
        """The split that validation reads."""
        return self.indexes.get("val") or self.indexes["train"]

    @property
    def longest(self) -> int:
        """The longest example's length, with any answer that the model may write."""
        return max(int(plan.examples.lengths.max()) for plan in (self.training, self.validation))

    @property
    def rejections(self) -> list[str]:
        """The lines of rejections.jsonl: one for each overlength row that is left out."""
        return [line for index in self.indexes.values() for line in index.rejections]
