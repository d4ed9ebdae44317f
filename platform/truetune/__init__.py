"""Fine-tune and distil language models on Ray, with the same bytes on any number of workers.

The names below are the public API. Each is imported on first use, so that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truetune.api.data import batches, collate, load_manifest, tokenise
    from truetune.api.jobs import run_job
    from truetune.api.session import Session
    from truetune.api.trainers import DistillationTrainer, LanguageModelTrainer
    from truetune.errors import InputError, ManifestError, TruetuneError
    from truetune.signals.interpreter import Interpreter

__version__ = "0.4.0"
__all__ = [
    "DistillationTrainer",
    "InputError",
    "Interpreter",
    "LanguageModelTrainer",
    "ManifestError",
    "Session",
    "TruetuneError",
    "batches",
    "collate",
    "load_manifest",
    "run_job",
    "tokenise",
]
# The quickest to import come first.
_MODULES = ("errors", "signals.interpreter", "api.jobs", "api.data", "api.trainers", "api.session")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
