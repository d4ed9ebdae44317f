"""The keys of a job file, with their types, ranges and defaults."""

import json
import math
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from truetune.storage.places import place, redacted

Split = Literal["train", "val"]
TEACHER = "distill.teacher"
FULL_LEARNING_RATE = 2e-5  # the default when every weight is trained


def _one_line(text: str) -> str:
    if not text.strip() or any(unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") for char in text):
        raise ValueError("it must be one line of text, not empty")
    return text


def _short_names(path: str) -> str:
    if any(len(name.encode()) > 255 for name in path.split("/")):
        raise ValueError("it must be shorter, since a file's or a folder's name has at most 255 bytes")
    return path


def _place(name: str) -> str:
    if redacted(name) != name:
        raise ValueError("it must hold no credentials, which belong in the environment")
    if name.lower().startswith(("http://", "https://")):
        raise ValueError("it must be a path or a storage URI such as s3://bucket/folder, not a web address")
    return str(Path(name).expanduser()) if name.startswith("~/") else name


Text = Annotated[str, Field(max_length=4096), AfterValidator(_one_line)]
PlaceName = Annotated[Text, AfterValidator(_place), AfterValidator(_short_names)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Source(Section):
    """Where a model comes from."""

    name: PlaceName
    revision: Text | None = None
    trust_remote_code: bool = False


class Model(Source):
    chat_template: PlaceName | None = None
    from_scratch: bool = False
    config: dict[str, Any] | None = None

    @field_validator("config")
    @classmethod
    def _typed(cls, value: dict[str, Any] | None, info: ValidationInfo) -> dict[str, Any] | None:
        if value and not info.data.get("from_scratch"):
            raise ValueError("only a model that is trained anew can be reshaped, so it needs model.from_scratch: true")
        return _as_json(value) or None


def _as_json(value: Any) -> Any:
    """The job file's scalars are text, and a model's config has no schema of ours to convert them by."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    with suppress(ValueError, AttributeError, RecursionError, OverflowError):
        if isinstance(number := json.loads(value.lower()), int | float) and math.isfinite(number):
            return number
    return value


class ManifestPin(Section):
    path: PlaceName
    # Any text passes here, so that `truetune pin` can open a job whose pin is a placeholder.
    sha256: Annotated[str, AfterValidator(str.lower)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class Data(Section):
    train: ManifestPin | list[ManifestPin]
    val: ManifestPin | list[ManifestPin] | None = None
    max_seq_len: Count = Field(default=1024, ge=3)
    overlength: Literal["error", "exclude"] = "error"
    cache: PlaceName | None = None

    @field_validator("train", "val", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        """Left to the union, a mistake would be reported once for each of its members."""
        if isinstance(value, list):
            if not value:
                raise ValueError("it must name at least one manifest")
            return TypeAdapter(list[ManifestPin]).validate_python(value)
        return value if value is None else ManifestPin.model_validate(value)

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
    alpha: float = Field(default=32, gt=0)
    dropout: float = Field(default=0.05, ge=0, le=0.99)
    target_modules: str | list[str] = "all-linear"

    @field_validator("target_modules", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        if value in ("all-linear", ["all-linear"]):
            return "all-linear"
        names = value.split(",") if isinstance(value, str) else value
        if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
            raise ValueError("it must be all-linear or a list of module names, such as [q_proj, v_proj]")
        return sorted({name.strip() for name in names})


class Blend(Section):
    """Distillation's loss."""

    temperature: float = Field(default=2.0, ge=0.01, le=100)
    alpha: float = Field(default=0.7, ge=0, le=1)


class Distill(Blend):
    teacher: Source
    top_k: Count | None = None
    cache: PlaceName | None = None


class Train(Section):
    epochs: Count = 1
    max_steps: Count | None = None
    batch_size: Count = 8
    packs_per_step: Count | None = None
    learning_rate: float = Field(default=2e-4, ge=0)
    weight_decay: float = Field(default=0.0, ge=0)
    lr_scheduler: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: int = Field(default=100, ge=0)
    lr_min_factor: float = Field(default=0.1, ge=0, le=1)
    max_grad_norm: float = Field(default=1.0, ge=0)
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    seed: int = Field(default=0, ge=0, lt=2**63)
    shuffle: bool = True
    exact: bool = True
    activation_checkpointing: bool = False
    samples: int = Field(default=4, ge=0, le=100)
    eval_every: Count | None = None
    checkpoint_every: Count | None = None
    checkpoint_minutes: float = Field(default=10, gt=0)


class Cluster(Section):
    workers: Count | tuple[Count, Count] | None = None
    cpus_per_worker: Count = 1
    gpus_per_worker: int | None = Field(default=None, ge=0, le=1)
    shard: bool = False
    wait_for_nodes: bool = False
    max_restarts: int = Field(default=3, ge=0, lt=2**31)

    @property
    def fewest_workers(self) -> int:
        return self.workers[0] if isinstance(self.workers, tuple) else self.workers or 1

    @property
    def most_workers(self) -> int:
        return self.workers[1] if isinstance(self.workers, tuple) else self.workers or 1

    @field_validator("workers", mode="wrap")
    @classmethod
    def _count_or_range(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        with suppress(ValidationError):
            workers = validate(value)
            if not isinstance(workers, tuple) or workers[0] <= workers[1]:
                return workers
        raise ValueError("it must be a whole number from 1, or a range from the fewest to the most, such as [2, 8]")


class Mlflow(Section):
    tracking_uri: Text | None = None
    experiment: Text = Field(default="truetune", max_length=250)
    registered_model: Text | None = Field(default=None, max_length=250, pattern=r"^[^/:]*$")


class Job(Section):
    name: Annotated[Text, AfterValidator(_short_names)] = Field(max_length=200)
    output: PlaceName | None = None
    model: Model
    data: Data
    lora: Lora | None = None
    distill: Distill | None = None
    train: Train = Train()
    cluster: Cluster = Cluster()
    mlflow: Mlflow = Mlflow()

    @field_validator("train", "cluster", "mlflow", mode="before")
    @classmethod
    def _empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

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
        if self.lora is None and "learning_rate" not in self.train.model_fields_set:
            object.__setattr__(self, "train", self.train.model_copy(update={"learning_rate": FULL_LEARNING_RATE}))
        if self.distill and self.distill.top_k and not self.distill.cache:
            beside = str(place(str(self.output)).parent / "teacher-cache")
            object.__setattr__(self, "distill", self.distill.model_copy(update={"cache": beside}))
        return self

    @property
    def sources(self) -> dict[str, Source]:
        """The models that it reads, by their sections."""
        return {"model": self.model} | ({TEACHER: self.distill.teacher} if self.distill else {})

    def with_source(self, section: str, **values: Any) -> Self:
        if section == TEACHER:
            return self.with_values("distill", teacher=self.sources[section].model_copy(update=values))
        return self.with_values(section, **values)

    def with_values(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


def flatten(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys. A list of manifests has its places as keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, list) and f"{prefix}{key}" in ("data.train", "data.val"):
            value = dict(enumerate(value))
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
