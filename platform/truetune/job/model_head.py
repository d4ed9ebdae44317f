"""The head of a model that gives a label or a score, in place of one that gives the next token."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.storage.json_objects import read_object

CLASS_ENDING = "ForSequenceClassification"
LAYER = "score"  # the head's name in transformers' classes
IN_ADAPTER = "head.json"  # an adapter's file with what a merge has to change in the base's config


@dataclass(frozen=True)
class ModelHead:
    labels: tuple[str, ...] = ()  # none for a reward model, whose one output is its score

    @property
    def config(self) -> dict[str, Any]:
        """The entries of a transformers config that describe the head."""
        names = self.labels or ("reward",)
        return {
            "id2label": {str(number): name for number, name in enumerate(names)},
            "label2id": {name: number for number, name in enumerate(names)},
            "problem_type": "single_label_classification" if self.labels else "regression",
        }


def saved_head(folder: Path) -> ModelHead | None:
    """Returns the head of the model in a folder, or None if the model writes text."""
    config = read_object(folder / "config.json")
    if not str((config.get("architectures") or [""])[0]).endswith(CLASS_ENDING):
        return None
    names = config.get("id2label") or {str(number): f"LABEL_{number}" for number in range(config.get("num_labels", 2))}
    return ModelHead(tuple(names[str(number)] for number in range(len(names))) if len(names) > 1 else ())
