"""Turns a sweep's `--try KEY=A,B` flags into a job for each combination."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truetune.errors import InputError, quote
from truetune.job.file import load_job
from truetune.job.schema import Job, flatten
from truetune.storage.location import locate, redacted

MAX_TRIALS = 1000
TRIALS = "trials"  # their folder, in the sweep's
SEED = "train.seed"
SHARED_KEYS = re.compile(r"name|output|mlflow(\..*)?|train\.best_by")


@dataclass(frozen=True)
class Trial:
    values: dict[str, str]  # of the keys that are tried, as they were typed
    job: Job  # with an output and a name of its own
    setting: str  # equal in the trials that differ only in their seed
    is_earlier: bool = False  # whether it is no part of this grid, and an earlier command ran it to its end

    @property
    def folder_name(self) -> str:
        return locate(str(self.job.output)).name

    def in_folder(self, folder_name: str, run_name: str) -> "Trial":
        """Returns the same trial in another folder of its sweep."""
        output = str(locate(str(self.job.output)).parent / folder_name)
        return replace(self, job=self.job.model_copy(update={"output": output, "name": run_name}))

    def text_of(self, key: str) -> str:
        """Returns the job's value of any dotted key, as an override would give it."""
        if key in self.values:
            return self.values[key]
        value: Any = self.job.model_dump(mode="json")
        for name in key.split("."):
            parts = {str(index): item for index, item in enumerate(value)} if isinstance(value, list) else value
            value = parts.get(name) if isinstance(parts, dict) else None
        return as_override(value)

    @property
    def label(self) -> str:
        return " ".join(
            f"{key}={value if value.isprintable() else quote(value, 200)}" for key, value in self.values.items()
        )

    @property
    def overrides(self) -> dict[str, Any]:
        """The values for JSON: numbers and booleans as such, and the rest as text that an override takes."""
        settings = flatten(self.job.model_dump())
        return {
            key: settings[key] if isinstance(settings.get(key), int | float) and text not in ("null", "~") else text
            for key, text in self.values.items()
        }


def as_override(value: Any) -> str:
    """Returns a value from JSON as the text after an override's equals sign."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def trials_of(path: Path, overrides: Sequence[str], tries: Sequence[str]) -> list[Trial]:
    """Returns every combination, with the last flag's values changing fastest."""
    choices: dict[str, list[str]] = {}
    for text in tries:
        key, listed = _parse(text)
        if key in choices:
            raise InputError(f"--try names {quote(key)} twice. Give all its values in one, as in --try KEY=A,B.")
        choices[key] = listed
    if (count := math.prod(map(len, choices.values()))) > MAX_TRIALS:
        raise InputError(f"--try: that makes {count:,} trials, and the limit is {MAX_TRIALS:,}. Try fewer values.")
    trials: dict[str, Trial] = {}
    for combination in itertools.product(*choices.values()):
        values = dict(zip(choices, combination, strict=True))
        job = load_job(path, [*overrides, *(f"{key}={value}" for key, value in values.items())])
        if not job.data.val:
            raise InputError(
                f"{path}: has no data.val, and figures from train rows would rank first the trial that overfits most. "
                "Split some rows off with `truetune data import --val-output`, and name them in data.val."
            )
        name = _folder_name(values)
        own = {"output": str(locate(str(job.output)) / TRIALS / name), "name": f"{job.name[:100]}-{name}"}
        trial = Trial(values, job.model_copy(update=own), job.model_dump_json(exclude={"train": {"seed"}}))
        if (earlier := trials.setdefault(job.model_dump_json(), trial)) is not trial:
            raise InputError(f"--try: {earlier.label} and {trial.label} are the same job. Leave one of them out.")
    return list(trials.values())


@contextmanager
def blaming(trial: Trial) -> Iterator[None]:
    """Has a refusal in the block say which trial it is about."""
    try:
        yield
    except InputError as error:
        if trial.is_earlier:
            raise InputError(
                f"{trial.job.output}: this earlier trial of the sweep can't be ranked with the new ones, since its "
                f"inputs have changed. Set another output, or move that trial away. The cause: {error}"
            ) from None
        raise InputError(f"With {trial.label}: {error}") from None


def _parse(text: str) -> tuple[str, list[str]]:
    """Splits a flag at the commas that are outside brackets and quotes."""
    key, equals, listed = text.partition("=")
    values, depth = [""], 0
    for token in re.findall(r"""\"(?:\\.|[^"\\])*"|(?<![^,\[{ ])'[^']*'|\\?.""", listed, re.DOTALL):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    key, values = key.strip(), [value.strip() for value in values]
    if not (equals and key and all(values)):
        raise InputError(
            f"--try {quote(redacted(text))} isn't a key with its values. Write it like "
            "--try train.learning_rate=1e-4,3e-4, with no space, and null for a key that is left out."
        )
    if SHARED_KEYS.fullmatch(key):
        raise InputError(f"--try: all trials share {quote(key)}. Give it one value, as a plain KEY=VALUE.")
    return key, values


def _folder_name(values: dict[str, str]) -> str:
    """Returns a name that shows the values, in the same order in any sweep that has them."""
    text = "_".join(f"{key.removeprefix('train.')}-{value}" for key, value in sorted(values.items()))
    plain = re.sub(r"[^a-z0-9_.+-]+", "-", text.lower())[:80]
    return text if plain == text else f"{plain.strip('-')}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
