"""A model's files. `base_model.py` finds and fetches them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetune.job.model_head import ModelHead

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
WEIGHT_FILES = ["model*.safetensors"]
LICENCE_FILES = ["LICENSE*", "NOTICE*", "USE_POLICY*"]  # they can't affect training, so no pin or hash needs them


@dataclass(frozen=True)
class ModelFiles:
    name: str  # a hub id, a URI, or a folder's absolute path
    revision: str | None  # the hub's commit; None for a folder
    folder: Path  # on this machine; holds the config and the tokenizer, and the weights after `fetch_weights`
    trust_remote_code: bool = False
    section: str = "model"  # of the job file
    has_weights: bool = True  # False if only its config and tokenizer are used
    chat_template: str | None = None  # the text of one that the job names in place of the tokenizer's own
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    new_tokens: tuple[str, ...] = ()
    trained_tokens: tuple[int, ...] = ()  # the ids of those and of any unseen stop token, once they are known
    dtype: str | None = None  # of the model that is saved, if not the base's
    # A resumed run's own LoRA targets, which go to PEFT unchanged, if they aren't those that `lora` gives today.
    peft_targets: str | list[str] | None = field(default=None, hash=False)
    quantize: str | None = None  # the format that its frozen linear layers are held in
    quantize_experts: bool = True
    processor_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)  # of its image processor
    head: ModelHead | None = None  # one for labels or for a score, if the job or the model's own config has one
    train_vision: str = "none"  # which of the parts that see are trained: none, projector or all
    # What messages call the job's keys, or the command's arguments, that gave the name and the revision.
    name_setting: str = field(default="model.name", compare=False)
    revision_setting: str = field(default="model.revision", compare=False)

    @property
    def patterns(self) -> list[str]:
        """The files that can affect training."""
        return SMALL_FILES + WEIGHT_FILES if self.has_weights else SMALL_FILES


def public_name(name: str) -> str:
    """Returns what a shipped file calls a model or a data file. An absolute path would tell of this machine."""
    path = Path(name.removeprefix("file://"))
    if not path.is_absolute():
        return name
    kept = 3 if path.parent.name == "checkpoints" else 2 if path.name in ("model", "adapter") else 1
    return "/".join(path.parts[1:][-kept:])  # a run's output, with the run's name
