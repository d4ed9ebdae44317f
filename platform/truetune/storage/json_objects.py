"""Reads a JSON file that must hold an object, such as a model's config."""

import json
from pathlib import Path
from typing import Any

from truetune.errors import InputError, refusing


def read_object(path: Path) -> dict[str, Any]:
    """Returns the object in a model's or an adapter's JSON file."""
    fix = "Correct it or fetch it again."
    with refusing(f"{path}: can't be read as JSON", fix, OSError, ValueError, RecursionError):
        value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise InputError(f"{path}: holds no JSON object. {fix}")
    return value
