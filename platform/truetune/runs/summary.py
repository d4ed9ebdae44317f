"""Builds summary.json: a finished run's losses, perplexities and times."""

from collections.abc import Sequence
from typing import Any

Metrics = dict[str, float]

EPOCH_FIGURES = ("train_loss", "train_perplexity", "val_loss", "val_perplexity", "val_accuracy", "lr", "epoch_time_s")


def summarise(history: Sequence[Metrics], has_val: bool, val_examples: int) -> dict[str, Any]:
    """Returns the content of summary.json. `history` holds each validation's and each epoch's metrics, in order."""
    validations = {point["step"]: point for point in history if "val_loss" in point}
    epochs = [validations[point["step"]] | point for point in history if "train_loss" in point]
    initial, final = (
        {name.removeprefix("val_"): value for name, value in validations[step].items() if name.startswith("val_")}
        for step in (0, epochs[-1]["step"])
    )
    return {
        "total_steps": epochs[-1]["step"],
        "validated_on": "val manifest" if has_val else f"a sample of {val_examples} train rows (no val manifest)",
        "val_examples": val_examples,
        "initial_val": initial,
        "final_val": final,
        "epochs": [{name: epoch[name] for name in ("epoch", *EPOCH_FIGURES)} for epoch in epochs],
        "loss_improved": final["loss"] < initial["loss"],
        "perplexity_reduction_ratio": initial["perplexity"] / final["perplexity"],
        "total_training_time_s": sum(epoch["epoch_time_s"] for epoch in epochs),
        "mlflow_run_id": None,
    }
