"""A job in the making, and an account of what became of each of another trainer's settings.

A setting is refused unless some code takes it, or `settings.py` knows that it changes neither the loss nor the tokens.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from truetune.errors import InputError, printable
from truetune.job.converting.secrets import described, is_template_argument, shown, without_uri_credentials
from truetune.job.converting.settings import ELSEWHERE, is_neutral, is_without_effect
from truetune.job.file import broken_rule
from truetune.job.other_names import SAME, hint
from truetune.job.schema import Job
from truetune.storage.uris import HIDDEN

# Keys of ours that don't change what is learned, so the job can do without a value that it doesn't accept.
_OPTIONAL = re.compile(r"name|mlflow\..*|train\.(activation_checkpointing|checkpoint_every|eval_every)")
# `data import` takes these columns into a prompt by their names, and the other trainers only when they are told to.
WITHOUT_CONTEXT = ["--ignore=system", "--ignore=history"]
UNCONVERTED = "For KTO or a reward model, start from `truetune data import --job` on its data."
UNKNOWN = "Truetune has nothing like it. Delete it to train without it."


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
    name: str  # of the job, and of its files
    ours: dict[str, Any] = field(default_factory=dict)  # by dotted key
    imports: list[Import] = field(default_factory=list)
    commands: list[list[str]] = field(default_factory=list)  # for the script to run after the imports
    files: dict[str, str] = field(default_factory=dict)  # that the job names, by path
    val_size: tuple[str, float] = ("", 0)  # the setting that holds rows out, and its value
    differences: list[str] = field(default_factory=list)  # carried over, but not quite
    left_out: dict[str, str] = field(default_factory=dict)  # harmless settings, and what to do about each
    refused: dict[str, str] = field(default_factory=dict)  # settings that stop the conversion, and the same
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

    def note(self, difference: str) -> None:
        if difference not in self.differences:
            self.differences.append(difference)

    def leave_out(self, name: str, value: Any, advice: str) -> None:
        """Reports a setting that isn't carried over, and that changes neither the loss nor the tokens."""
        self.left_out[f"{name}: {shown(name, value)}"] = advice

    def refuse(self, name: str, value: Any, advice: str = UNKNOWN) -> None:
        """Makes the conversion fail. It goes on for now, so that one error names every such setting."""
        self.refused[f"{name}: {shown(name, value)}"] = advice

    def require(self, name: str, default: str, needed: str, reason: str) -> None:
        """Takes a setting, and refuses it unless it has the needed value. `default` is the other trainer's."""
        is_default, value = name not in self.theirs, self.take(name, default)
        if not is_neutral(value, needed):
            setting = f"{name}: {shown(name, value)}" + (", the default" if is_default else "")
            self.refused[setting] = f"{reason} Set it to {needed} to train so."

    def take_the_rest(self, sections: set[str]) -> None:
        """Carries over the settings that only have another name. A key of a method that isn't used has no effect."""
        for name, value in self.theirs.items():
            section = SAME.get(name, "").partition(".")[0]
            is_unused = section in ("lora", "preference", "grpo", "distill") and section not in sections
            if is_unused or is_without_effect(name, value):
                self.needless.append(name)
            elif name == "chat_template_kwargs" and isinstance(value, dict):
                self._carry_template_arguments(value)
            elif name == "mlflow_tracking_uri" and ("://" not in str(value) or HIDDEN in str(value)):
                self.leave_out(name, HIDDEN, "Set mlflow.tracking_uri to a URI such as http://host:5000.")
            elif name in SAME:
                self.carry(SAME[name], value, name)
            elif re.fullmatch(ELSEWHERE, name):
                self.leave_out(name, value, hint(name) or "The job doesn't use it.")
            else:
                self.refuse(name, value, f"{known} Delete it to go on." if (known := hint(name)) else UNKNOWN)
        self.theirs = {}

    def _carry_template_arguments(self, arguments: dict[str, Any]) -> None:
        known = {name: value for name, value in arguments.items() if is_template_argument(name, value)}
        self.carry("model.chat_template_kwargs", known, "chat_template_kwargs")
        for name in sorted(arguments.keys() - known.keys()):
            advice = "It may be a secret. Delete it, and add it to the job's model.chat_template_kwargs."
            self.refuse(f"chat_template_kwargs.{name}", HIDDEN, advice)

    def job(self) -> Job:
        """Returns the job, or raises an error that names every refused setting."""
        while True:
            try:
                job = Job.model_validate(_nested(self.ours))
                break
            except ValidationError as errors:
                error = errors.errors()[0]
            at, rule = ".".join(map(str, error["loc"])), broken_rule(error)
            key = next((key for key in self._origins if f"{at}.".startswith(f"{key}.")), None)
            if key is None or key == "model.name":
                self._stop_if_refused()
                raise InputError(f"it gives no valid {at or 'job'} ({rule}). Correct the setting that stands for it.")
            origin, value = self._origins.pop(key), self.ours.pop(key)
            chooses_step = key == "train.eval_every" and self.selects
            if _OPTIONAL.fullmatch(key) and not chooses_step:
                self.leave_out(origin, value, f"As {key}, {rule}. Set that key in the job.")
                self.ours.setdefault("name", self.name)
            else:
                self.refuse(origin, value, f"As {key}, {rule}. Change it.")
        self._stop_if_refused()
        return job

    @property
    def selects(self) -> bool:
        """Whether validations choose the step that is kept, or the last one."""
        return self.ours.get("train.keep") == "best" or "train.patience" in self.ours

    def _stop_if_refused(self) -> None:
        if self.refused:
            lines = "".join(f"\n  {printable(f'{setting}. {advice}')}" for setting, advice in self.refused.items())
            raise InputError(
                f"the job could learn something else than this config does, so nothing was written. In a copy of the "
                f"config, change:{lines}"
            )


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


def template(text: str, **columns: Any) -> str:
    """Returns a format string as a template of `data import`, in which each placeholder names its column."""
    named = re.sub(r"\{\{|\}\}|\{(\w+)\}", lambda found: _placeholder(found, columns), text)
    return named.replace("\\", "\\\\").replace("\n", "\\n")


def _placeholder(found: re.Match[str], columns: dict[str, Any]) -> str:
    return f"{{{as_text(found[1], columns[found[1]])}}}" if found[1] in columns else found[0]


def sources_of(where: str, entry: dict[str, Any]) -> list[str]:
    """Takes `path` and `data_files` from the arguments of `datasets.load_dataset`, and returns what to import."""
    if "path" not in entry:
        raise InputError(f"{where} has no path. Add one.")
    path, files = as_text(f"{where}.path", entry.pop("path")), entry.pop("data_files", [])
    files = [as_text(f"{where}.data_files", each) for each in (files if isinstance(files, list) else [files])]
    if Path(path).is_dir():
        return [each if Path(each).exists() else str(Path(path, each)) for each in files] or [path]
    is_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", path) and not Path(path).exists()
    return [f"hf://datasets/{path}/{each}" if is_hub else each for each in files] or [path]


def refuse_the_rest(draft: Draft, where: str, entry: dict[str, Any]) -> None:
    """Refuses the settings of a data set that nothing has taken."""
    for name, value in entry.items():
        if name == "split":
            draft.refuse(f"{where}.split", value, "Take a whole split, or its first rows, as in train[:1000].")
        else:
            draft.refuse(f"{where}.{name}", value)
