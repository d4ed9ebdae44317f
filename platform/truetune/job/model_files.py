"""A model's files. `base_model.py` finds and fetches them."""

from dataclasses import dataclass
from pathlib import Path

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True)
class ModelFiles:
    name: str  # a hub id, a URI, or a folder's absolute path
    revision: str | None  # the hub's commit; None for a folder
    folder: Path  # on this machine; holds the config and the tokenizer, and the weights after `fetch_weights`
    trust_remote_code: bool = False
    section: str = "model"  # of the job file, for messages
    has_weights: bool = True  # False if only its config and tokenizer are used
    chat_template: str | None = None  # the text of one that the job names in place of the tokenizer's own

    @property
    def patterns(self) -> list[str]:
        """The files that can affect training."""
        return SMALL_FILES + WEIGHT_FILES * self.has_weights
