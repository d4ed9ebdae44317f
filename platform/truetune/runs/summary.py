"""Builds summary.json: a finished run's losses, perplexities and times."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

Metrics = dict[str, float]

EPOCH_FIGURES = ("train_loss", "train_perplexity", "val_loss", "val_perplexity", "val_accuracy", "lr", "epoch_time_s")
LARGE_LOSS = 0.05  # the share of the improvement that rounding may cost without a warning


def summarise(history: Sequence[Metrics], has_val: bool, val_examples: int) -> dict[str, Any]:
    """Returns the content of summary.json. `history` holds each validation's and each epoch's metrics, in order."""
    validations = {point["step"]: point for point in history if "val_loss" in point}
    epochs = [validations[point["step"]] | point for point in history if "train_loss" in point]
    initial, final = (
        {name.removeprefix("val_"): value for name, value in validations[step].items() if name.startswith("val_")}
        for step in (0, epochs[-1]["step"])
    )
    shipped = {name.removeprefix("shipped_"): value for name, value in history[-1].items() if "shipped_" in name}
    return {
        "total_steps": epochs[-1]["step"],
        "validated_on": "val manifest" if has_val else f"a sample of {val_examples} train rows (no val manifest)",
        "val_examples": val_examples,
        "initial_val": initial,
        "final_val": final,
        "shipped_val": shipped or None,
        "epochs": [{name: epoch[name] for name in ("epoch", *EPOCH_FIGURES)} for epoch in epochs],
        "loss_improved": final["loss"] < initial["loss"],
        "perplexity_reduction_ratio": initial["perplexity"] / final["perplexity"],
        "total_training_time_s": sum(epoch["epoch_time_s"] for epoch in epochs),
        "mlflow_run_id": None,
    }


def is_dead(summary: dict[str, Any], vocabulary: int) -> bool:
    """Returns whether the model ended up giving every token the same probability, as after a diverged run."""
    return math.isclose(summary["final_val"]["loss"], math.log(vocabulary), rel_tol=1e-4)


def result_warnings(summary: dict[str, Any]) -> Iterator[str]:
    before, after, shipped = summary["initial_val"]["loss"], summary["final_val"]["loss"], summary["shipped_val"]
    if summary["diverged"]:
        yield "The run diverged: its model predicts nothing, and isn't registered. Lower train.learning_rate."
    elif after > before:
        yield f"The model is worse than its start: val_loss went from {before:.4f} to {after:.4f}."
    elif not shipped:
        yield "The model as it is saved has no figures: LoRA is on its tied embedding or head, or rounding broke it."
    elif shipped["loss"] - after > LARGE_LOSS * (before - after) > 0:
        yield (
            f"As it is saved, the model has a val_loss of {shipped['loss']:.4f}, and not {after:.4f}. "
            "Set model.dtype to fp32 to keep all that it learnt."
        )
