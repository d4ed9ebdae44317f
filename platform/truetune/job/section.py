"""What the sections of a job file are made of: their base classes, and the types of their keys."""

import json
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
)

from truetune.job.method import Method
from truetune.storage.location import redacted


def _one_line(text: str) -> str:
    if not text.strip() or any(unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") for char in text):
        raise ValueError("it must be one line of text, not empty")
    return text


def short_names(path: str) -> str:
    if any(len(name.encode()) > 255 for name in path.split("/")):
        raise ValueError("it must be shorter, since a file's or a folder's name has at most 255 bytes")
    return path


def _location(name: str) -> str:
    if redacted(name) != name:
        raise ValueError("it must hold no credentials, which belong in the environment")
    if name.lower().startswith(("http://", "https://")):
        raise ValueError("it must be a path or a storage URI such as s3://bucket/folder, not a web address")
    return str(Path(name).expanduser()) if name.startswith("~/") else name


def web_address(url: str) -> str:
    if re.search("[@?#]", url) or redacted(url) != url:
        raise ValueError(
            "it must hold no credentials or query, since a key belongs in "
            "TRUETUNE_JUDGE_API_KEY or TRUETUNE_SAMPLER_API_KEY"
        )
    with suppress(ValueError):
        parts = urlsplit(url)
        if re.fullmatch(r"https?://[^\s\\]+", url) and parts.hostname and parts.port != 0:
            return url
    raise ValueError("it must be a web address, such as http://127.0.0.1:8080/v1")


T = TypeVar("T")
# Every key makes the model, and so can't change on a resume, but those that are marked as one of these.
NOT_IDENTITY = "not part of a run's identity"
NOT_INHERITED = "not taken from the record when a resumed job leaves it out"
MayChange = Annotated[T, NOT_IDENTITY, NOT_INHERITED]  # it changes no byte, or the run's environment records it
Pinned = Annotated[T, NOT_IDENTITY]  # it says where something is, whose hash takes its place

Text = Annotated[str, Field(max_length=4096), AfterValidator(_one_line)]
LocationName = Annotated[Text, AfterValidator(_location), AfterValidator(short_names)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Pattern = Annotated[str, Field(min_length=1, max_length=4096)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def with_defaults(self, **defaults: Any) -> Self:
        """Returns a copy with these values for the keys that the job leaves out. They still count as left out."""
        taken = {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        return self.model_construct(set(self.model_fields_set), **dict(self) | taken)

    def identity(self, prefix: str = "") -> dict[str, Any]:
        """Returns the settings that make the model, by their dotted keys. Those that are null are left out."""
        settings: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if value is None or NOT_IDENTITY in field.metadata:
                continue
            if isinstance(value, Section):
                settings |= value.identity(f"{prefix}{name}.")
            else:
                settings[prefix + name] = json.dumps(value, sort_keys=True) if isinstance(value, dict) else value
        return settings


class ObjectiveSection(Section):
    """A section that chooses the loss. A job has at most one, and with none it is supervised fine-tuning."""

    @property
    def method(self) -> Method:
        """What the objective needs and what it reports."""
        raise NotImplementedError

    def definition_of(self, metric: str, identity: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Returns the entries of a run's identity on which the meaning of a validation metric depends.

        A sweep refuses to rank trials that differ in one. By default they are all of this section's keys, which
        start with `prefix`.
        """
        return {key: value for key, value in identity.items() if key.startswith(prefix)}

    def warnings(self) -> list[str]:
        """Returns a warning for each key that is set and that has no effect."""
        return []
