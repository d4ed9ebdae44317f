"""The keys of a job file, with their types, ranges and defaults."""

import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from truetune.storage.places import redacted

Split = Literal["train", "val"]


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


class Model(Section):
    name: PlaceName
    revision: Text | None = None
    trust_remote_code: bool = False


class ManifestPin(Section):
    path: PlaceName
    # Any text passes here, so that `truetune pin` can open a job whose pin is a placeholder.
    sha256: Annotated[str, AfterValidator(str.lower)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class Data(Section):
    train: ManifestPin
    val: ManifestPin | None = None
    max_seq_len: Count = Field(default=1024, ge=3)
    overlength: Literal["error", "exclude"] = "error"

    @property
    def pins(self) -> dict[Split, ManifestPin]:
        return {"train": self.train, "val": self.val} if self.val else {"train": self.train}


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
    distill: None = None
    train: Train = Train()
    cluster: Cluster = Cluster()
    mlflow: Mlflow = Mlflow()

    @field_validator("train", "cluster", "mlflow", mode="before")
    @classmethod
    def _empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("distill", mode="before")
    @classmethod
    def _no_distillation(cls, value: Any) -> None:
        if value is not None:
            raise ValueError("this release can't distil, so it must be left out")

    @model_validator(mode="after")
    def _dependent_defaults(self) -> Self:
        # Frozen sections can't be assigned to, and a validator can't return a copy.
        if self.output is None:
            object.__setattr__(self, "output", f"runs/{self.name}")
        if self.lora is None and "learning_rate" not in self.train.model_fields_set:
            object.__setattr__(self, "train", self.train.model_copy(update={"learning_rate": 2e-5}))
        return self

    def with_values(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
