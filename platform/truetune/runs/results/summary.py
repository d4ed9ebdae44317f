"""Builds summary.json: a finished run's losses, perplexities and times."""

from collections.abc import Sequence
from typing import Any

from truetune.export.merge.quantisation import better_merge, merge_losses
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.upgrade import upgrade_summary

Metrics = dict[str, float]

VAL_MANIFEST = "val manifest"
EPOCH_FIGURES = ("train_loss", "train_perplexity", "val_loss", "val_perplexity", "val_accuracy", "lr", "epoch_time_s")


def read_summary(folder: RunFolder) -> dict[str, Any]:
    return upgrade_summary(read_json(folder.summary))


def summarise(
    history: Sequence[Metrics], has_val: bool, val_examples: int, *, is_quantised: bool = False
) -> dict[str, Any]:
    """Returns the content of summary.json.

    `history` holds each validation's and each epoch's metrics, in order. A job's ends with what came after training.
    """
    validations = {point["step"]: point for point in history if "val_loss" in point}
    epochs = [validations[point["step"]] | point for point in history if "train_loss" in point]
    ending = history[-1]
    kept = ending.get("kept_step", epochs[-1]["step"])
    initial, final = (
        {name.removeprefix("val_"): value for name, value in validations[step].items() if name.startswith("val_")}
        for step in (0, kept)
    )
    shipped = {name.removeprefix("shipped_"): value for name, value in ending.items() if "shipped_" in name}
    merges = merge_losses(ending)
    return {
        "total_steps": epochs[-1]["step"],
        "kept_step": kept,
        "reused_steps": ending.get("reused_steps", 0),
        "validated_on": VAL_MANIFEST if has_val else f"a sample of {val_examples} train rows (no val manifest)",
        "val_examples": val_examples,
        "initial_val": initial,
        "final_val": final,
        "shipped_val": shipped or None,
        "merged_into": better_merge(merges) if is_quantised else None,
        "merged_val_loss": merges or None,
        "unstopped": final.get("unstopped", ending.get("samples_unstopped")),
        "epochs": [{name: epoch[name] for name in ("epoch", *EPOCH_FIGURES)} for epoch in epochs],
        "loss_improved": final["loss"] < initial["loss"],
        "perplexity_reduction_ratio": initial["perplexity"] / final["perplexity"],
        "total_training_time_s": sum(epoch["epoch_time_s"] for epoch in epochs),
        "mlflow_run_id": None,
    }
