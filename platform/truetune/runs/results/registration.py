"""Whether a finished run's model is fit for MLflow's registry. One that isn't is still saved and logged."""

from typing import Any

from truetune.evaluation.intervals import gain_of

MOST = 0.5  # the share of unstopped answers above which a model "never stops"


def faults_of(summary: dict[str, Any]) -> dict[str, str]:
    """Returns what keeps the model out of the registry, in words, by the name of the tag that marks it in MLflow."""
    if summary["diverged"]:
        return {"diverged": "it diverged"}
    faults = {}
    if is_worse_than_start(summary):
        faults["worse_than_start"] = "it is worse than its start"
    if (summary["unstopped"] or 0) > MOST:
        faults["never_stops"] = f"{summary['unstopped']:.0%} of its answers never stop"
    return faults


def is_worse_than_start(summary: dict[str, Any]) -> bool:
    """Returns whether training made the model worse: by task metrics that moved beyond noise, or else by its loss."""
    results = summary["eval"] or {"metrics": {}}
    directions = {gain_of(each["change"], each["better"]) for each in results["metrics"].values()}
    if directions - {0}:
        return -1 in directions
    return bool((summary["shipped_val"] or summary["final_val"])["loss"] > summary["initial_val"]["loss"])
