"""The environment that a run is computed in. The bytes are promised only while all of it stays the same."""

import platform
from importlib.metadata import version
from typing import Any

from truetune import __version__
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


def changes(recorded: Environment, now: Environment) -> list[str]:
    """Returns a phrase for each difference from the recorded environment that can change the bytes."""
    then = flatten({part: recorded[part] or {} for part in now})
    # In a GPU's half precision, a sharded layer's norms are rounded too. A CPU's bf16 rounds only in its matmuls.
    if then.get("device.precision") == "fp32" or then.get("device.matmul", "").endswith("bf16"):
        then.pop("device.shard", None)
    return [
        f"{NAMES.get(key, key.removeprefix('versions.'))} was {quote(then[key])} and is now {quote(value)}"
        for key, value in flatten(now).items()
        if then.get(key, value) != value and not key.endswith("_reason")
    ]
