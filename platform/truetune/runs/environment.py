"""The environment that a run is computed in. The bytes are promised only while all of it stays the same."""

import functools
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from truetune import __version__
from truetune.data.randomness import digest
from truetune.errors import quote
from truetune.job.schema import flatten

Environment = dict[str, Any]  # run.json's `device` and `versions`

LIBRARIES = ("torch", "transformers", "peft", "tokenizers", "numpy", "safetensors", "ray")
NAMES = {
    "device.type": "the kind of device",
    "device.name": "the device",
    "device.precision": "the precision",
    "device.path": "the path",
    "device.teacher_path": "the teacher's path",
    "device.matmul": "the matmul kernel",
    "device.compiler": "the kernels' compiler",
    "device.fallbacks": "the list of kernels that failed their check",
    "device.teacher_fallbacks": "the list of kernels that failed the teacher's check",
    "device.threads": "cluster.cpus_per_worker",
    "device.shard": "cluster.shard",
}


def library_versions() -> dict[str, str]:
    return {"truetune": __version__, "python": platform.python_version()} | {name: version(name) for name in LIBRARIES}


def environment_of(device: dict[str, Any]) -> Environment:
    """Returns this process's environment, given what its trainer computes with."""
    return {"device": device, "versions": library_versions()}


def changes(recorded: Environment, now: Environment) -> list[str]:
    """Returns a phrase for each difference from the recorded environment that can change the bytes."""
    then = _telling({part: recorded[part] or {} for part in now})
    return [
        f"{NAMES.get(key, key.removeprefix('versions.'))} was {quote(then[key])} and is now {quote(value)}"
        for key, value in flatten(now).items()
        if then.get(key, value) != value
    ]


def environment_key(environment: Environment) -> str:
    """Returns a hash of all in an environment that can change the bytes, and of Truetune's own code."""
    return digest(sorted(_telling(environment).items()), _code())


def _telling(environment: Environment) -> dict[str, Any]:
    """Returns the entries that can change the bytes, by their dotted keys."""
    flat = {key: value for key, value in flatten(environment).items() if not key.endswith("_reason")}
    # In a GPU's half precision, a sharded layer's norms are rounded too. A CPU's bf16 rounds only in its matmuls.
    if flat.get("device.precision") == "fp32" or flat.get("device.matmul", "").endswith("bf16"):
        flat.pop("device.shard", None)
    return flat


@functools.cache
def _code() -> str:
    """Returns a hash of the package's source, which may change between two releases."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".c", ".h"))
    return digest([path.read_text("utf-8") for path in files])
