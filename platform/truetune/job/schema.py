"""The keys of a job file. `make generated` turns them and their docstrings into the JSON Schema and the manual."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from truetune.errors import InputError
from truetune.job.method import FINE_TUNING, Alarm, Better, Directions, Episodes, Method, Rates, Rollouts
from truetune.job.model_head import ModelHead
from truetune.job.section import (
    Count,
    LocationName,
    MayChange,
    ObjectiveSection,
    Pattern,
    Pinned,
    Section,
    Text,
    short_names,
    web_address,
)
from truetune.storage.location import locate

Split = Literal["train", "val"]
TEACHER = "distill.teacher"
JUDGE = "judge"  # the metric's name
REWARD_MODEL = "reward_model"  # the name of the metric that is a reward model's score
MOST_LABELS = 10_000
NEW_TOKENS = 256  # the default length of an answer that has no reference to go by
FROM_SCRATCH_RATE = 6e-4
SIMPO_BETA = 2.0


def _comma_separated(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


ScorerNames = Annotated[list[Text], Field(min_length=1, max_length=50), BeforeValidator(_comma_separated)]
MetricNames = Annotated[list[Text], Field(max_length=50), BeforeValidator(_comma_separated)]
# The metrics of answers that the model has sampled; and figures that only say how sure it is of its own tokens.
SAMPLED_METRICS: dict[str, Better | None] = {
    "ce_loss": "lower",
    "entropy": None,
    "answer_length": None,
    "cut_off": "lower",
}
EPISODE_METRICS: dict[str, Better | None] = {"turns": None, "tool_calls": None, "failed_calls": "lower"}
SELF_CONFIDENCE = ("perplexity", "accuracy", "ce_loss", "logprob_gap")


def _function_names(scorers: list[str]) -> list[str]:
    return [REWARD_MODEL if names_a_reward_model(each) else each.rpartition(":")[2] for each in scorers]


def names_a_reward_model(scorer: str) -> bool:
    """Returns whether a scorer is named by a path, a URI or a hub id, and so is neither built in nor a function."""
    return "/" in scorer and ":" not in scorer.rpartition("/")[2]


def own_metrics(scorers: list[str]) -> list[str]:
    """Returns the names of the scorers that are the user's own functions."""
    return _function_names([scorer for scorer in scorers if ":" in scorer and not names_a_reward_model(scorer)])


class Source(Section):
    """Where a model comes from."""

    name: Pinned[LocationName]
    """A hub id, a folder or a folder's URI."""
    revision: Pinned[Text | None] = None
    """The hub commit. Default: the latest, or the cached one when offline. A run records it and resumes with it."""
    trust_remote_code: bool = False
    """Lets the model run its own code."""
    quantize: Literal["nf4"] | None = None
    """`nf4` holds the frozen linear layers in 4 bits, as QLoRA does. Training such a model needs `lora`."""
    quantize_experts: bool = True
    """Whether `quantize` also applies to the experts of a mixture-of-experts model."""

    def identity(self, prefix: str = "") -> dict[str, Any]:
        settings = super().identity(prefix)
        if not self.quantize:
            del settings[f"{prefix}quantize_experts"]
        return settings


class Model(Source):
    adapter: Pinned[LocationName | None] = None
    """A LoRA run, its checkpoint or a PEFT adapter to continue from.

    It sets `lora`'s rank, scale, variant and targets.
    """
    chat_template: Pinned[LocationName | None] = None
    """`chatml`, `plain`, a `.jinja` file or another model's name, in place of the tokenizer's own template."""
    chat_template_kwargs: dict[str, Any] | None = None
    """The template's arguments, such as `{enable_thinking: false}`. They are saved with the model."""
    new_tokens: list[Text] = []
    """Special tokens to add. Their embedding rows are trained, even under LoRA."""
    processor_kwargs: dict[str, Any] | None = None
    """The image processor's arguments, such as `{do_image_splitting: false}`. They are saved with the model."""
    train_vision: Literal["none", "projector", "all"] = "none"
    """Which vision layers are trained: none, the layers after the vision tower, or the tower too."""
    dtype: Literal["bf16", "fp16", "fp32"] | None = None
    """The saved model's dtype.

    Default: the base's, or fp32 if rounding would lose over 5% of training's improvement.
    """
    from_scratch: bool = False
    """Takes only the config and the tokenizer, and starts from random weights."""
    config: dict[str, Any] | None = None
    """With `from_scratch`, changes to the config, such as `{num_hidden_layers: 4}`."""

    @field_validator("from_scratch")
    @classmethod
    def _no_adapter(cls, value: bool, info: ValidationInfo) -> bool:
        if value and info.data.get("adapter"):
            raise ValueError("model.adapter needs the weights that it was trained on")
        return value

    @field_validator("config")
    @classmethod
    def _typed(cls, value: dict[str, Any] | None, info: ValidationInfo) -> dict[str, Any] | None:
        if value and not info.data.get("from_scratch"):
            raise ValueError("only a model that is trained anew can be reshaped, so it needs model.from_scratch: true")
        if not all(re.fullmatch(r"[\w.-]+", key) for key in flatten(value or {})):  # or MLflow would refuse the run
            raise ValueError("its keys must be names, such as num_hidden_layers")
        return _as_json(value) or None

    @field_validator("processor_kwargs")
    @classmethod
    def _named(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if not all(re.fullmatch(r"[\w.]+", key) for key in flatten(value or {})):
            raise ValueError("its keys must be names, such as do_image_splitting")
        return _as_json(value) or None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _arguments(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        for name in value or ():
            if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) or name in (
                "messages",
                "tools",
                "add_generation_prompt",
            ):
                raise ValueError("its keys must be a template's own arguments, such as enable_thinking")
        if any(isinstance(each, dict | list) for each in (value or {}).values()):
            raise ValueError("each of its values must be a text, a number, true or false")
        return _as_json(value) or None

    @field_validator("new_tokens")
    @classmethod
    def _distinct(cls, value: list[str]) -> list[str]:
        if len(set(value)) < len(value):
            raise ValueError("it must name each token once")
        return value


def _as_json(value: Any) -> Any:
    """Converts text that reads as a number or a boolean, since a model's config has no schema of ours to do it."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    with suppress(ValueError, AttributeError, RecursionError, OverflowError):
        if isinstance(number := json.loads(value.lower()), int | float) and math.isfinite(number):
            return number
    return value


class ManifestPin(Section):
    path: LocationName
    """A manifest's path or URI."""
    # Any text passes here, so that `truetune pin` can open a job whose pin is a placeholder.
    sha256: Annotated[str, AfterValidator(str.lower)] | None = None
    """The manifest's hash, called its pin. `truetune pin` writes it."""
    repeat: float = Field(default=1, ge=0, le=1000)
    """Training only. 3 uses each example three times an epoch; 0.25 uses a different quarter of them in each epoch."""
    stage: Count = 1
    """Training only. Stages run in order, each for `train.epochs`. A file may be in several stages."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


def _one_or_several(value: Any) -> Any:
    """Validates one pin or a list. Left to the union, a mistake would be reported once for each of its members."""
    if not isinstance(value, list):
        return ManifestPin.model_validate(value)
    if not value:
        raise ValueError("it must name at least one manifest")
    return TypeAdapter(list[ManifestPin]).validate_python(value)


Pins = Annotated[
    ManifestPin | list[ManifestPin], BeforeValidator(_one_or_several, ManifestPin | str | list[ManifestPin | str])
]


class Data(Section):
    train: Pinned[Pins]
    """A manifest, or a list of them."""
    val: Pinned[Pins | None] = None
    """Like `data.train`.

    With several manifests, each also gets a `val_loss_NAME`. With none, up to 64 training rows are measured instead.
    """
    max_seq_len: int = Field(default=1024, ge=3, lt=2**31)
    """The most tokens in an example, EOS included. Nothing is truncated: a long plain text is split into windows.

    When the model trains on its own answers, this limits only the prompt.
    """
    overlength: Literal["error", "exclude"] = "error"
    """`exclude` leaves out pairs and conversations over `max_seq_len`, and records them."""
    pair_tokens: Literal["whole", "apart"] = "whole"
    """`whole` tokenises a pair as the model will be used: with any BOS, and the target as the prompt's continuation."""
    seen_prompts: Literal["exclude", "keep"] = "exclude"
    """What to do with validation rows whose prompt is in the training data. Use `keep` if all rows share one prompt."""
    prompt_template: MayChange[Annotated[str, Field(max_length=4096)] | None] = None
    """How the rows' prompts were made, for the model card. `truetune data import` writes it."""
    cache: MayChange[LocationName | None] = None
    """A folder or a URI for cached tokens and image features.

    By default each machine caches its own tokens, and the features go to `image-cache`, beside `output`.
    """

    @field_validator("val")
    @classmethod
    def _read_once(cls, value: Any) -> Any:
        if any(pin.repeat != 1 or pin.stage != 1 for pin in (value if isinstance(value, list) else [value]) if pin):
            raise ValueError("a validation reads each row once, so it must have no repeat and no stage")
        return value

    def identity(self, prefix: str = "") -> dict[str, Any]:
        pins = self.splits["train"]
        settings: dict[str, Any] = {f"{key}.repeat": pin.repeat for key, pin in pins.items() if pin.repeat != 1}
        for key, pin in pins.items():
            if pin.stage != 1:  # the split's own hash counts each file once, so it doesn't say which is in which stage
                settings |= {f"{key}.stage": pin.stage, f"{key}.sha256": pin.sha256}
        return super().identity(prefix) | settings

    def stages(self, split: Split) -> list[dict[str, ManifestPin]]:
        """Returns each stage's manifests by their keys, from the first stage on."""
        pins = self.splits[split]
        numbers = sorted({pin.stage for pin in pins.values()})
        return [{key: pin for key, pin in pins.items() if pin.stage == number} for number in numbers]

    @property
    def splits(self) -> dict[Split, dict[str, ManifestPin]]:
        """Each split's manifests by their keys, such as data.train, or data.train.0 in a list."""
        given: dict[Split, Any] = {"train": self.train, "val": self.val}
        return {
            split: {f"data.{split}.{n}": pin for n, pin in enumerate(pins)}
            if isinstance(pins, list)
            else {f"data.{split}": pins}
            for split, pins in given.items()
            if pins
        }

    @property
    def pins(self) -> dict[str, ManifestPin]:
        return {key: pin for pins in self.splits.values() for key, pin in pins.items()}


class Lora(Section):
    r: Count = 16
    """The rank."""
    alpha: float = Field(default=32, gt=0)
    """The update is scaled by `alpha` / `r`."""
    dropout: float = Field(default=0.05, ge=0, le=0.99)
    """The share of an adapter's inputs that is dropped in training. Under GRPO and on-policy distillation, none is."""
    target_modules: str | list[str] = "all-linear"
    """Or a list, such as `[q_proj, v_proj]`, or a regular expression for whole names. Each must match a module."""
    exclude_modules: str | list[str] | None = None
    """Modules that are left out of the targets, with all inside them: a list or a regular expression."""
    modules_to_save: list[Text] | None = None
    """Modules that are trained in full, such as `[embed_tokens, lm_head]`. Tied weights stay tied."""
    experts: bool = False
    """Also adapts each expert of a mixture-of-experts model, with no dropout. The router is never adapted."""
    use_rslora: bool = False
    """Scales the update by `alpha` / √`r`, which suits high ranks."""
    use_dora: bool = False
    """DoRA: also trains the norm of each output's weights. With `dropout`, the base's matmuls run twice."""

    @field_validator("target_modules", "exclude_modules", "modules_to_save", mode="before")
    @classmethod
    def _names(cls, value: Any, info: ValidationInfo) -> Any:
        is_target = info.field_name == "target_modules"
        if is_target and value in ("all-linear", ["all-linear"]):
            return "all-linear"
        if not is_target and value in (None, []):
            return None
        if isinstance(value, str) and re.search(r"[\\^$*+?{[|(]", value) and info.field_name != "modules_to_save":
            try:
                return re.compile(value).pattern
            except (re.error, RecursionError, OverflowError) as error:
                raise ValueError(f"it must be a regular expression that compiles ({error})") from None
        names = value.split(",") if isinstance(value, str) else value
        if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
            raise ValueError(
                f"it must be {'all-linear or ' if is_target else ''}a list of module names, such as [q_proj, v_proj]"
            )
        return sorted({name.strip() for name in names})

    @field_validator("use_dora")
    @classmethod
    def _no_experts(cls, value: bool, info: ValidationInfo) -> bool:
        if value and info.data.get("experts"):
            raise ValueError("PEFT has no DoRA for stacked experts, so with lora.experts it must be false")
        return value


class Blend(Section):
    """Distillation's loss."""

    temperature: float = Field(default=2.0, ge=0.01, le=100)
    """The temperature of the teacher and the student in the KL term, from 0.01 to 100."""
    alpha: float = Field(default=0.7, ge=0, le=1)
    """The KL term's weight, from 0 to 1. Cross-entropy's weight is 1 - `alpha`."""


class Distill(Blend, ObjectiveSection):
    teacher: Source
    """A model with the student's tokenizer."""
    top_k: Count | None = None
    """Runs the teacher once, and caches this many logits for each token."""
    cache: MayChange[LocationName | None] = None
    """A folder or a URI for the cached logits. Default: `teacher-cache`, beside `output`."""
    on_policy: bool = False
    """The student writes the answers, and the loss is KL(student ‖ teacher) alone, at temperature 1."""
    max_new_tokens: Count = NEW_TOKENS
    """With `on_policy`, the most tokens in an answer."""

    @field_validator("on_policy")
    @classmethod
    def _live_teacher(cls, value: bool, info: ValidationInfo) -> bool:
        if value and info.data.get("top_k"):
            raise ValueError("no cache can hold answers that aren't written yet, so it must have no distill.top_k")
        return value

    @property
    def method(self) -> Method:
        metrics: dict[str, Better | None] = {"kl_loss": "lower", "teacher_agreement": "higher", "teacher_loss": None}
        if self.on_policy:
            return Method(
                "truetune.losses.reverse_kl:ReverseKL",
                title="on-policy distillation",
                rows="prompts",
                teacher=self.teacher,
                rollouts=Rollouts("distill", self.max_new_tokens),
                metrics=metrics | SAMPLED_METRICS | {"logprob_gap": None},
                unshown=(*SELF_CONFIDENCE, "kl_loss"),  # which is the loss
            )
        if self.top_k:
            metrics["top_k_mass"] = None
        return Method("truetune.losses.distillation:Distillation", teacher=self.teacher, metrics=metrics)

    def definition_of(self, metric: str, identity: dict[str, Any], prefix: str) -> dict[str, Any]:
        if not self.on_policy and metric not in self.method.metrics:  # the metric is plain cross-entropy's
            return {}
        keys = ["distill.on_policy", TEACHER, f"{TEACHER}.quantize", "distill.top_k"]
        if self.on_policy:
            keys.append("distill.max_new_tokens")
        elif metric in ("kl_loss", "top_k_mass"):
            keys.append("distill.temperature")
        return {key: identity.get(key) for key in keys}

    def warnings(self) -> list[str]:
        return [
            f"distill.{name} is not used: on policy, the loss is the reverse KL at temperature 1."
            for name, field in Blend.model_fields.items()
            if self.on_policy and getattr(self, name) not in (1, field.default)
        ]


class Loss(ObjectiveSection):
    function: Text
    """`file.py:function`. It takes an example's `logprobs` and `metadata`, and returns its loss."""

    @property
    def method(self) -> Method:
        return Method(
            "truetune.losses.own_loss:OwnLoss",
            title="custom",
            functions={"loss.function": self.function},
            takes_own_loss=True,
        )

    def identity(self, prefix: str = "") -> dict[str, Any]:
        """Leaves out the file's path, since its hash takes that place."""
        return {f"{prefix}function": self.function.rpartition(":")[2]}

    def definition_of(self, metric: str, identity: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {}  # a validation measures cross-entropy, whatever the function


class Grpo(ObjectiveSection):
    rewards: ScorerNames
    """Scorers, as in `eval.metrics`. An answer's reward is their sum."""
    group_size: int = Field(default=8, ge=2, le=1024)
    """Answers that are sampled for each prompt. `train.batch_size` counts prompts."""
    temperature: float = Field(default=1.0, ge=0.01, le=100)
    """The temperature for sampling, and for the log-probabilities in the loss."""
    max_new_tokens: Count = NEW_TOKENS
    """The most tokens in an answer.

    In an episode (several turns) it counts every turn, and the replies between them.
    """
    answer: Pattern | None = None
    """As `eval.answer`: the part of an answer, and of a reference, that is scored."""
    reward_weights: list[float] | None = None
    """A multiplier for each of `rewards`. Default: 1 for each."""
    tools: MetricNames = []
    """Functions that the model may call, each as `file.py:function`, with type hints and a docstring."""
    env: Text | None = None
    """`file.py:function`. It takes `messages` and `metadata`, and returns the user's next message, or None to end."""
    max_turns: int = Field(default=8, ge=1, le=400)
    """The most turns that the model takes in one episode."""
    max_reply: Count = 10_000
    """The most characters kept of a tool's result or an environment's message."""
    kl: float = Field(default=0.0, ge=0, le=100)
    """The weight of the KL penalty against the starting model. It is TRL's `beta`."""
    updates: int = Field(default=1, ge=1, le=100)
    """Optimizer updates on each batch of samples. It is TRL's `num_iterations`."""
    clip: float = Field(default=0.2, gt=0, lt=1)
    """How far the probability ratio may move from 1 before it is clipped. It is TRL's `epsilon`.

    It has no effect on a batch's first update.
    """
    clip_high: float | None = Field(default=None, gt=0, le=100)
    """In place of `clip`, for a ratio above 1."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` is GSPO: one ratio for each answer, the geometric mean of its tokens' ratios."""
    advantage: Literal["scaled", "centred"] = "scaled"
    """`centred` is Dr. GRPO: the advantage isn't divided by the standard deviation of the group's rewards."""
    skip_cut_off: bool = False
    """Leaves answers that were cut off out of the loss. Their rewards still count in their group's mean."""

    @field_validator("reward_weights")
    @classmethod
    def _one_each(cls, value: list[float] | None, info: ValidationInfo) -> list[float] | None:
        if value is not None and len(value) != len(info.data.get("rewards", value)):
            raise ValueError("it must have one number for each of grpo.rewards")
        return value

    @property
    def method(self) -> Method:
        parts = [f"rewards/{name}" for name in _function_names(self.rewards)]
        rewards: dict[str, Better | None] = dict.fromkeys(["reward", *parts], "higher")
        episodes = (
            Episodes(tuple(self.tools), self.env, self.max_turns, self.max_reply) if self.tools or self.env else None
        )
        functions = {f"grpo.tools.{n}": tool for n, tool in enumerate(self.tools)} | (
            {"grpo.env": self.env} if self.env else {}
        )
        return Method(
            "truetune.losses.grpo:GrpoLoss",
            title="GRPO",
            rows="prompts",
            rollouts=Rollouts(
                "grpo", self.max_new_tokens, self.group_size, self.rewards, self.answer, episodes, takes_server=True
            ),
            functions=functions,
            needs_start_model=bool(self.kl),
            rates=Rates(lora=1e-5, every_weight=1e-6),
            metrics=rewards | SAMPLED_METRICS | (EPISODE_METRICS if episodes else {}),
            headline="reward",
            unshown=(*SELF_CONFIDENCE, "loss", *(parts if len(parts) == 1 else ())),
            stop_reason="once every group's rewards were equal",
        )

    def definition_of(self, metric: str, identity: dict[str, Any], prefix: str) -> dict[str, Any]:
        definition = super().definition_of(metric, identity, prefix)
        # A validation samples one answer to each prompt, and has no loss but its reward.
        of_the_loss = ("group_size", "kl", "updates", "clip", "clip_high", "ratio", "advantage", "skip_cut_off")
        return {key: value for key, value in definition.items() if key.removeprefix(prefix) not in of_the_loss}

    def identity(self, prefix: str = "") -> dict[str, Any]:
        """Leaves out the paths of the functions' files, since their hashes take that place."""
        named = {"rewards": self.rewards, "tools": self.tools} | ({"env": [self.env]} if self.env else {})
        return super().identity(prefix) | {prefix + key: _function_names(each) for key, each in named.items()}


COLLAPSE = Alarm(
    "ce_loss",
    rise=math.log(2),  # a token's probability has halved
    message="The chosen answers' log-probability is collapsing: a token of theirs is under half as likely as at the "
    "start, so the model is leaving both answers behind. Lower train.learning_rate, or set preference.sft_weight, as "
    "to 0.2.",
)


class Preference(ObjectiveSection):
    loss: Literal["dpo", "ipo", "simpo"] = "dpo"
    """`simpo` uses no reference model."""
    beta: float = Field(default=0.1, ge=0.001, le=100)
    """Scales the rewards. A higher value keeps the model nearer the starting model. For `simpo` the default is 2."""
    gamma: float = Field(default=0.5, ge=0, le=100)
    """The target reward margin of `simpo`."""
    sft_weight: float = Field(default=0.0, ge=0, le=100)
    """The weight of an added cross-entropy loss on the chosen answers."""

    @field_validator("beta")
    @classmethod
    def _bounded_loss(cls, value: float, info: ValidationInfo) -> float:
        if info.data.get("loss") == "ipo" and value < 0.01:
            raise ValueError("for ipo, whose first loss is 1 / (2 beta) squared, it must be 0.01 or more")
        return value

    @property
    def method(self) -> Method:
        return Method(
            "truetune.losses.preference:PreferenceLoss",
            title=self.loss.upper(),
            rows="pairs",
            needs_start_logprobs=self.loss != "simpo",
            rates=Rates(lora=5e-5, every_weight=1e-6),
            metrics={
                "reward_accuracy": "higher",
                "reward_margin": "higher",
                "chosen_reward": "higher",
                "rejected_reward": "lower",
                "ce_loss": "lower",
            },
            highlights={"reward_accuracy": "It prefers the chosen answer in {} of the pairs."},
            alarm=COLLAPSE,
        )

    def definition_of(self, metric: str, identity: dict[str, Any], prefix: str) -> dict[str, Any]:
        if metric in ("token_accuracy", "ce_loss", "perplexity"):
            return {}
        keys = ["preference.loss"]
        if metric == "loss":
            keys += ["preference.gamma", "preference.sft_weight"]
        if metric != "reward_accuracy":
            keys.append("preference.beta")
        if self.method.needs_start_logprobs:
            keys += ["model", "model.adapter", "model.quantize"]
        definition = {key: identity.get(key) for key in keys}
        if self.loss == "ipo" and metric != "loss":
            definition["preference.loss"] = "dpo"  # the two have the same rewards
        return definition


class Classify(ObjectiveSection):
    labels: list[Text] | None = Field(default=None, min_length=2, max_length=MOST_LABELS)
    """The labels, in the order of the head's outputs. Default: the distinct training targets, stripped and sorted."""

    @field_validator("labels")
    @classmethod
    def _distinct(cls, value: list[str] | None) -> list[str] | None:
        if value and len({label.strip() for label in value}) < len(value):
            raise ValueError("it must name each label once")
        return value and [label.strip() for label in value]

    @property
    def method(self) -> Method:
        return Method(
            "truetune.losses.classification:Classification",
            title="classification",
            head=ModelHead(tuple(self.labels or ("", ""))),
            rates=Rates(lora=5e-4, every_weight=2e-5),
            accuracy_name="accuracy",
            unshown=("perplexity",),
        )


class RewardModel(ObjectiveSection):
    @property
    def method(self) -> Method:
        return Method(
            "truetune.losses.reward_model:RewardLoss",
            title="reward model",
            rows="pairs",
            head=ModelHead(),
            rates=Rates(lora=2e-4, every_weight=1e-5),
            metrics={"reward_accuracy": "higher", "reward_margin": "higher"},
            highlights={"reward_accuracy": "It scores the chosen answer higher in {} of the pairs."},
            accuracy_name="accuracy",
            unshown=("perplexity", "accuracy"),
        )


class Kto(ObjectiveSection):
    beta: float = Field(default=0.1, ge=0.001, le=100)
    """Scales the log-ratios. A higher value keeps the model nearer the starting model."""
    good_weight: float = Field(default=1.0, ge=0, le=10_000)
    """The weight of a good answer's loss. If neither weight is set, the rarer kind is weighted up to count as much."""
    bad_weight: float = Field(default=1.0, ge=0, le=10_000)
    """The weight of a bad answer's loss."""

    @property
    def method(self) -> Method:
        return Method(
            "truetune.losses.kto:KtoLoss",
            title="KTO",
            rows="feedback",
            needs_start_model=True,
            rates=Rates(lora=5e-5, every_weight=1e-6),
            metrics={"kl": None, "reward_margin": "higher"},
            accuracy_name="accuracy",
            unshown=("perplexity",),
        )


class Eval(Section):
    metrics: ScorerNames
    """Built-in metrics such as `exact_match`, `number` and `judge`; your own `file.py:function`; or a reward model."""
    answer: Pattern | None = None
    """A regular expression that picks the part of an answer, and of a reference, that is scored.

    It takes the last match, or that match's group 1.
    """
    rows: Count = 200
    """How many evenly spaced validation rows are answered."""
    max_new_tokens: Count | None = None
    """The most tokens in an answer. Default: 1.5 times the longest reference's tokens, plus 8.

    Under GRPO and on-policy distillation, the default is that section's `max_new_tokens`.
    """
    lower_is_better: MetricNames = []
    """Your own metrics for which lower is better. A metric in neither list can't choose the best step or trial."""
    higher_is_better: MetricNames = []
    """Your own metrics for which higher is better."""

    @field_validator("lower_is_better", "higher_is_better")
    @classmethod
    def _own_metrics(cls, names: list[str], info: ValidationInfo) -> list[str]:
        if "metrics" not in info.data:  # which has its own error
            return names
        own = own_metrics(info.data["metrics"])
        names = [name if name in own else name.removeprefix("val_") for name in _function_names(names)]
        if set(names) - set(own):
            raise ValueError(f"it may name only your own functions among eval.metrics ({', '.join(own) or 'none'})")
        if set(names) & set(info.data.get("lower_is_better", ())):
            raise ValueError("it must name no metric that eval.lower_is_better names")
        return sorted(set(names))

    @property
    def directions(self) -> Directions:
        """Which way each of the user's own metrics is better, where the job says."""
        return {
            name: "lower" if name in self.lower_is_better else "higher" if name in self.higher_is_better else None
            for name in own_metrics(self.metrics)
        }


class Judge(Section):
    model: LocationName
    """The model's name on the server. Without `url`: a hub id, a folder or a run."""
    rubric: str = Field(min_length=1, max_length=20_000)
    """What makes an answer good, in your own words."""
    url: Annotated[Text, AfterValidator(web_address)] | None = None
    """An OpenAI-compatible server, such as `http://127.0.0.1:8080/v1`. Its key is in `TRUETUNE_JUDGE_API_KEY`."""
    revision: Text | None = None
    """The commit of a judge from the hub. Default: the latest. A run records it and resumes with it."""


class Scoring(Section):
    timeout_seconds: float = Field(default=60, gt=0, le=86_400)
    """The longest that one call of a scorer may take."""
    concurrency: int = Field(default=16, ge=1, le=1024)
    """The most calls that each worker has under way at once."""
    judge: Judge | None = None
    """The model behind the metric `judge`."""


class SamplerSection(Section):
    cache_gib: float | None = Field(default=None, gt=0, le=100_000)
    """The most memory for a worker's key-value cache. A larger cache samples more long answers at once.

    Default: 8 on a GPU, and 1 elsewhere.
    """
    url: MayChange[Annotated[Text, AfterValidator(web_address)] | None] = None
    """A vLLM server of the base model, which samples for GRPO's steps. Any key is in `TRUETUNE_SAMPLER_API_KEY`."""
    folder: MayChange[LocationName | None] = None
    """Where each step's adapter is written for that server, which must see this path too. Default: in `output`."""

    def identity(self, prefix: str = "") -> dict[str, Any]:
        """Says whether a server samples, and not where it is."""
        return super().identity(prefix) | ({f"{prefix}url": "a server"} if self.url else {})


class Train(Section):
    epochs: Count = 1
    """Passes over each stage's data. If an epoch has under 100 steps, the default is enough to reach 100, at most 3."""
    max_steps: Count | None = None
    """The run's length in steps. The last stage repeats for as many epochs as that takes."""
    batch_size: Count = 8
    """Examples in an optimizer step, over all workers. An epoch's last step may be short."""
    packs_per_step: Count | None = None
    """How many packs (groups of examples) a step is split into, and so the most workers that it can keep busy.

    The default is a power of two that depends on a step's tokens, with a shared prefix counted once. On GPUs it is the
    smallest at which a pack fits one micro-batch. On CPUs it starts at 2, and doubles up to 8 while each pack would
    keep 256 tokens; past 8, it doubles only while a pack has over 4,096. Each pack computes a shared prefix for itself,
    so the doubling also stops before that would add a tenth more tokens.
    """
    learning_rate: float = Field(default=2e-4, ge=0)
    """The peak rate of AdamW, whose epsilon is 1e-8. The default depends on the method and on the size of the data."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    """AdamW's decay rates for its first and second moments."""
    moments: Literal["fp32", "bf16"] = "fp32"
    """The dtype of AdamW's moments.

    `bf16` saves 4 bytes a trained weight. Its rounding is stochastic, but repeatable.
    """
    weight_decay: float = Field(default=0.0, ge=0)
    """Applies to the trained weights that get a gradient in the step."""
    weight_decay_on: Literal["matrices", "all"] = "matrices"
    """`matrices` spares norms and biases, as transformers' Trainer does."""
    lr_scheduler: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the rate falls after the warm-up. `wsd` holds it until `decay_steps` are left, so the run can be extended."""
    decay_steps: Count | None = None
    """Under `wsd`, the number of final steps over which the rate falls linearly. Default: a fifth of the last epoch."""
    warmup_steps: int = Field(default=100, ge=0)
    """Capped at a fifth of the run, or under `wsd` at a fifth of the first epoch."""
    warmup_ratio: float | None = Field(default=None, ge=0, le=1)
    """In place of `warmup_steps`: the warm-up's share of the run, or under `wsd` of the first epoch, rounded up."""
    lr_min_factor: float = Field(default=0.1, ge=0, le=1)
    """The rate falls towards this share of `learning_rate`."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """0 turns clipping off."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is bf16 where the device has it. Otherwise it is fp16 on a GPU, and fp32 on a processor."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the order of the data, the initial weights and dropout."""
    shuffle: bool = True
    """`false` keeps file order."""
    exact: bool = True
    """`false` sums gradients as floats and allows any CUDA kernel, so a rerun may not give the same bytes."""
    activation_checkpointing: MayChange[bool | Literal["auto"]] = "auto"
    """Saves memory by computing each layer twice. It doesn't change the result.

    On a GPU, `auto` recomputes as few layers as the memory allows.
    """
    require_fast_path: MayChange[bool] = False
    """Refuses a model or a teacher that takes the plain path, which on a GPU costs several times more."""
    samples: MayChange[int] = Field(default=4, ge=0, le=100)
    """How many validation prompts the model answers before and after training. It doesn't change the weights."""
    eval_every: MayChange[Count | None] = None
    """Steps between validations. There is always one before the first step and after each epoch."""
    keep: Literal["last", "best"] = "last"
    """`best` saves the model of the best validated step after step 0. A tie goes to the earliest."""
    best_by: Text = "val_loss"
    """The `val_` metric that chooses the best step. It must be known whether higher or lower is better.

    Under GRPO, the default means `val_reward`.
    """
    patience: Count | None = None
    """Stops after this many validations in a row without a new best. With it, `keep` defaults to `best`."""
    checkpoint_every: MayChange[Count | None] = None
    """Steps between checkpoints."""
    checkpoint_minutes: MayChange[float] = Field(default=10, gt=0)
    """The longest time between checkpoints."""
    checkpoint_budget_gib: MayChange[float] = Field(default=2, ge=0)
    """Disk space for a LoRA run's evenly spaced checkpoints, which `--from` and `forget` start from. 0 keeps none."""

    @field_validator("precision", mode="before")
    @classmethod
    def _one_bf16(cls, value: Any) -> Any:
        if value == "bf16-cpu":
            raise ValueError("it must be bf16, which is the name for CPUs too")
        return value

    @field_validator("warmup_ratio")
    @classmethod
    def _one_warmup(cls, value: float | None, info: ValidationInfo) -> float | None:
        usual = cls.model_fields["warmup_steps"].default  # which a run's record spells out
        if value is not None and info.data.get("warmup_steps", usual) != usual:
            raise ValueError("train.warmup_steps is set too, so one of the two must be left out")
        return value

    @property
    def selects(self) -> bool:
        """Whether validations can decide which model the run makes."""
        return self.keep == "best" or self.patience is not None or self.best_by != "val_loss"


class Cluster(Section):
    workers: Count | tuple[Count, Count] | None = None
    """A number, or a range such as `[2, 8]`. It may exceed the cores if the command starts its own Ray.

    Default: one for each GPU, or for each core if there is no GPU, but no more than `train.packs_per_step`. With
    `shard`, one for each GPU.
    """
    cpus_per_worker: Count = 1
    """Also the number of threads. Several one-thread workers are faster than one with several, but take more memory."""
    gpus_per_worker: int | None = Field(default=None, ge=0, le=1)
    """0 or 1. Default: 1 if there are GPUs."""
    shard: bool = False
    """Shards the weights and the optimizer over the workers."""
    wait_for_nodes: bool = False
    """If the cluster is too small for the job, waits for more nodes instead of refusing."""
    max_restarts: int = Field(default=3, ge=0, lt=2**31)
    """How many times one command recovers from a lost worker."""
    timeout_minutes: float = Field(default=30, ge=0.1, le=100_000)
    """How long a worker waits for the others before the attempt fails. The base model's download doesn't count."""

    @property
    def fewest_workers(self) -> int:
        return self.workers[0] if isinstance(self.workers, tuple) else self.workers or 1

    @property
    def most_workers(self) -> int:
        return self.workers[1] if isinstance(self.workers, tuple) else self.workers or 1

    def usual_workers(self, room: int, on_gpus: bool, packs_per_step: int) -> int:
        """Returns the default number of workers. A sharded GPU with no pack still holds its share of the weights."""
        return max(1, room if self.shard and on_gpus else min(room, packs_per_step))

    @field_validator("workers", mode="wrap")
    @classmethod
    def _count_or_range(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        with suppress(ValidationError):
            workers = validate(value)
            if not isinstance(workers, tuple) or workers[0] <= workers[1]:
                return workers
        raise ValueError("it must be a whole number from 1, or a range from the fewest to the most, such as [2, 8]")


class Export(Section):
    gguf: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] = "q8_0"
    """The type of the GGUF file, for llama.cpp and Ollama. `q6_k` and the smaller types need `llama-quantize`."""


class Mlflow(Section):
    tracking_uri: Text | None = None
    """Default: `MLFLOW_TRACKING_URI`, else `sqlite:///runs/mlflow.db`."""
    experiment: Text = Field(default="truetune", max_length=250)
    """The experiment's name. It is created if it doesn't exist."""
    registered_model: Text | None = Field(default=None, max_length=250, pattern=r"^(\.?[^./:][^/:]*)$")
    """Registers the finished model under this name.

    It is not registered if it is worse than before training, or if over half of its answers never stop.
    """
    rows: bool | None = None
    """Whether the text of rows and answers is sent to MLflow. Default: only if the store is on this machine."""


def _may_be_empty(section: type[Section]) -> BeforeValidator:
    return BeforeValidator(lambda value: {} if value is None else value, section | None)


class Job(Section):
    """A Truetune job."""

    name: MayChange[Annotated[Text, AfterValidator(short_names)]] = Field(max_length=200)
    """The run's name, in MLflow too."""
    output: MayChange[LocationName | None] = None
    """The run folder: a path or a URI. Default: `runs/` and the name."""
    model: Model
    """The model to train."""
    data: Data
    """The training and validation data."""
    lora: Lora | None = None
    """Without it every weight is trained. `lora: {}` takes the defaults."""
    distill: Distill | None = None
    """With it, the model learns from a teacher."""
    preference: Preference | None = None
    """With it, the model learns to prefer each row's chosen answer to its rejected one."""
    kto: Kto | None = None
    """With it, the model learns from answers that are each marked good or bad."""
    classify: Classify | None = None
    """With it, the model gets a head that chooses among labels."""
    reward_model: RewardModel | None = None
    """With it, the model gets a head that scores each row's chosen answer above its rejected one."""
    grpo: Grpo | None = None
    """With it, the model samples answers to each prompt, and learns from those that score above the others."""
    loss: Loss | None = None
    """With it, the model learns by a loss of your own."""
    eval: MayChange[Eval | None] = None
    """With it, each validation has the model answer rows, and scores the answers."""
    scoring: MayChange[Annotated[Scoring, _may_be_empty(Scoring)]] = Scoring()
    """How metrics and rewards are run."""
    sampler: MayChange[Annotated[SamplerSection, _may_be_empty(SamplerSection)]] = SamplerSection()
    """How the model writes answers."""
    train: Annotated[Train, _may_be_empty(Train)] = Train()
    """The steps and the optimizer."""
    cluster: MayChange[Annotated[Cluster, _may_be_empty(Cluster)]] = Cluster()
    """The workers."""
    export: MayChange[Export | None] = None
    """With it, the run ends with a GGUF file too."""
    mlflow: MayChange[Annotated[Mlflow, _may_be_empty(Mlflow)]] = Mlflow()
    """Where the run is recorded."""

    @field_validator("cluster")
    @classmethod
    def _whole_weights(cls, value: Cluster, info: ValidationInfo) -> Cluster:
        distill = info.data.get("distill")
        held = [info.data.get("model"), distill.teacher if distill and not distill.top_k else None]
        if value.shard and any(source and source.quantize for source in held):
            raise ValueError("FSDP2 can't shard weights that are quantised, so it must have no shard with quantize")
        return value

    @field_validator("lora")
    @classmethod
    def _needs_weights(cls, value: Lora | None, info: ValidationInfo) -> Lora | None:
        if value and "model" in info.data and info.data["model"].from_scratch:
            raise ValueError("model.from_scratch leaves no trained model to adapt, so it must be left out")
        return value

    @model_validator(mode="after")
    def _dependent_defaults(self) -> Self:
        # Frozen sections can't be assigned to, and a validator can't return a copy.
        if self.output is None:
            object.__setattr__(self, "output", f"runs/{self.name}")
        if self.model.adapter and self.lora is None:
            object.__setattr__(self, "lora", Lora())
        if self.lora and self.method.rollouts:
            object.__setattr__(self, "lora", self.lora.with_defaults(dropout=0.0))
        if self.preference and self.preference.loss == "simpo":
            object.__setattr__(self, "preference", self.preference.with_defaults(beta=SIMPO_BETA))
        if self.classify and not self.eval:
            object.__setattr__(self, "eval", Eval(metrics=["exact_match"], rows=MOST_LABELS))
        keep = "best" if self.train.patience else "last"
        object.__setattr__(self, "train", self.train.with_defaults(learning_rate=self._usual_rate, keep=keep))
        if self.distill and self.distill.top_k and not self.distill.cache:
            beside = str(locate(str(self.output)).parent / "teacher-cache")
            object.__setattr__(self, "distill", self.distill.model_copy(update={"cache": beside}))
        return self

    @property
    def _usual_rate(self) -> float:
        if self.model.from_scratch:
            return FROM_SCRATCH_RATE
        return self.method.rates.lora if self.lora else self.method.rates.every_weight

    def identity(self, prefix: str = "") -> dict[str, Any]:
        """Adds when validations happen and what they score, if they can decide which model the run makes."""
        settings = super().identity(prefix)
        if self.answers_make_the_model:
            settings |= self.sampler.identity("sampler.")
        if self.train.selects and self.train.eval_every:
            settings["train.eval_every"] = self.train.eval_every
        if self.train.selects and self.eval:  # a file's hash takes the place of its path
            settings |= self.eval.identity("eval.") | {"eval.metrics": _function_names(self.eval.metrics)}
            # Only the direction of the metric that chooses can change the model.
            del settings["eval.lower_is_better"], settings["eval.higher_is_better"]
            if direction := self.eval.directions.get(self.train.best_by.removeprefix("val_")):
                settings["train.best_by.better"] = direction
        return settings

    @property
    def answers_make_the_model(self) -> bool:
        """Whether the model trains on its own answers, or their scores choose its step."""
        return bool(self.method.rollouts or (self.train.selects and self.eval))

    @property
    def objective_key(self) -> str | None:
        """The name of the section that chooses the loss. With none, the loss is cross-entropy."""
        names = [name for name, section in self if isinstance(section, ObjectiveSection)]
        if len(names) > 1:
            raise InputError(f"The sections {' and '.join(names)} each choose the loss. Keep one of them.")
        return names[0] if names else None

    @property
    def objective_settings(self) -> ObjectiveSection | None:
        return getattr(self, self.objective_key) if self.objective_key else None

    @property
    def method(self) -> Method:
        """What the job's objective needs and reports."""
        return self.objective_settings.method if self.objective_settings else FINE_TUNING

    @property
    def directions(self) -> Directions:
        """Which way each metric of the objective, and each of the user's own, is better."""
        return {**self.method.metrics, **(self.eval.directions if self.eval else {})}

    @property
    def cached_teacher(self) -> Distill | None:
        """The `distill` section, if its teacher runs once, into a cache."""
        return self.distill if self.distill and self.distill.top_k else None

    @property
    def uses_judge(self) -> bool:
        metrics = self.eval.metrics if self.eval else ()
        rewards = self.method.rollouts.rewards if self.method.rollouts else ()
        return JUDGE in metrics or JUDGE in rewards

    @property
    def sources(self) -> dict[str, Source]:
        """The models that it reads, by their sections."""
        return {"model": self.model} | ({TEACHER: self.method.teacher} if self.method.teacher else {})

    def with_source(self, section: str, **values: Any) -> Self:
        if section == TEACHER:
            return self.with_values("distill", teacher=self.sources[section].model_copy(update=values))
        return self.with_values(section, **values)

    def with_values(self, section: str, **values: Any) -> Self:
        """Returns a copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


def flatten(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings by their dotted keys. A list of manifests has its indices as keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, list) and f"{prefix}{key}" in ("data.train", "data.val"):
            value = dict(enumerate(value))
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
