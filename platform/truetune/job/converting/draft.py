"""A job in the making, and an account of what became of each of another trainer's settings."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from truetune.errors import InputError
from truetune.job.converting.secrets import described, is_template_argument, shown, without_uri_credentials
from truetune.job.file import broken_rule
from truetune.job.other_names import SAME, hint, is_needless
from truetune.job.schema import Job
from truetune.storage.uris import HIDDEN

# Switches that are off here too.
OFF_HERE = "load_in_8bit train_on_inputs train_on_prompt mask_history gptq streaming lora_fan_in_fan_out".split()
OFF_HERE += ["push_to_hub", "resume_from_checkpoint", "activation_offloading"]


def is_on(value: Any) -> bool:
    return str(value).lower() not in ("none", "false", "no", "off", "0")


@dataclass
class Import:
    """One `truetune data import`, without its outputs."""

    arguments: list[str]
    is_for_validation: bool = False


@dataclass
class Draft:
    theirs: dict[str, Any]  # the settings that nothing has taken yet; every scalar is text
    ours: dict[str, Any] = field(default_factory=dict)  # by dotted key
    imports: list[Import] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # carried over, but not quite
    dropped: dict[str, str] = field(default_factory=dict)  # not carried over, and what to do about it
    needless: list[str] = field(default_factory=list)
    _origins: dict[str, str] = field(default_factory=dict)

    def public(self, values: dict[str, Any], where: str = "") -> dict[str, Any]:
        """Returns settings without the credentials in their URIs, and reports each one that had any."""
        changed: list[str] = []
        values = without_uri_credentials(values, where, changed)
        self.differences += [
            f"A URI in {name} is without its login and options, which may be secret. Give those in the environment."
            for name in changed
        ]
        return values

    def take(self, name: str, default: Any = None) -> Any:
        return self.theirs.pop(name, default)

    def take_if(self, name: str, *values: str) -> bool:
        """Takes a setting only if it has one of these values, and returns whether it did."""
        return self.theirs.get(name) in values and self.take(name) is not None

    def number(self, name: str, default: float) -> float:
        try:
            number = float(value := self.take(name, default))
        except (TypeError, ValueError):
            number = -1
        if not 0 <= number < 2**31:
            raise InputError(f"{name} is {described(value)}. Make it a number, from 0.")
        return number

    def carry(self, key: str, value: Any, origin: str) -> None:
        """Sets a key of ours to a value of theirs, which the job may yet refuse."""
        self.ours[key], self._origins[key] = value, origin

    def drop(self, name: str, value: Any, advice: str | None = None) -> None:
        self.dropped[f"{name}: {shown(name, value)}"] = advice or hint(name) or "Truetune has nothing like it."

    def take_the_rest(self, sections: set[str]) -> None:
        """Carries over the settings that only have another name. A key of a method that isn't used has no effect."""
        for name, value in self.theirs.items():
            section = SAME.get(name, "").partition(".")[0]
            is_unused = section in ("lora", "preference", "grpo", "distill") and section not in sections
            if is_unused or is_needless(name) or (name in OFF_HERE and not is_on(value)):
                self.needless.append(name)
            elif name == "chat_template_kwargs" and isinstance(value, dict):
                self._carry_template_arguments(value)
            elif name == "mlflow_tracking_uri" and ("://" not in str(value) or HIDDEN in str(value)):
                self.drop(name, HIDDEN, "Set mlflow.tracking_uri to a URI such as http://host:5000.")
            elif name in SAME:
                self.carry(SAME[name], value, name)
            else:
                self.drop(name, value)
        self.theirs = {}

    def _carry_template_arguments(self, arguments: dict[str, Any]) -> None:
        known = {name: value for name, value in arguments.items() if is_template_argument(name, value)}
        self.carry("model.chat_template_kwargs", known, "chat_template_kwargs")
        for name in sorted(arguments.keys() - known.keys()):
            self.drop(
                f"chat_template_kwargs.{name}", HIDDEN, "If it is no secret, add it to model.chat_template_kwargs."
            )

    def job(self) -> Job:
        """Returns the job, without any value that it refuses."""
        while True:
            try:
                return Job.model_validate(_nested(self.ours))
            except ValidationError as errors:
                error = errors.errors()[0]
            at, rule = ".".join(map(str, error["loc"])), broken_rule(error)
            key = next((key for key in self._origins if f"{at}.".startswith(f"{key}.")), None)
            if key is None or key == "model.name":
                raise InputError(f"it gives no valid {at} ({rule}). Correct the setting that stands for it.")
            self.drop(self._origins.pop(key), self.ours.pop(key), f"As {key}, {rule}. Set that key in the job.")


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        holder = nested
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[name] = value
    return nested


def as_section(name: str, value: Any) -> dict[str, Any]:
    """Returns a section's settings, without those that are left blank."""
    if not isinstance(value, dict):
        raise InputError(f"{name} is {described(value)}. Make it a section with keys.")
    return {key: item for key, item in value.items() if item is not None}


def as_text(name: str, value: Any) -> str:
    """Returns a value for the import script, which must not get a whole section with whatever is in it."""
    if isinstance(value, dict | list):
        raise InputError(f"{name} is {described(value)}. Make it one value.")
    return str(value)


def source_flags(entry: dict[str, Any], names: dict[str, str]) -> list[str]:
    """Takes from a data set's entry the settings that are flags of ours, given by their names there."""
    flags = [f"{flag}={as_text(name, entry.pop(name))}" for name, flag in names.items() if name in entry]
    for flag in (flag for flag in flags if flag.startswith("--split=") and "[" in flag):
        split, _, part = flag.partition("[")
        flags[flags.index(flag)], entry["split"] = split, f"[{part}"  # the part is left, and so is reported
        flags += [f"--limit={entry.pop('split')[2:-1]}"] if re.fullmatch(r":\d+]", part) else []
    return flags
