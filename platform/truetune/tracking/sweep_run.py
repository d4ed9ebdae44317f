"""A sweep's parent run in MLflow, under which its trials stand."""

import json
import threading
from collections.abc import Callable
from typing import Any

from truetune.runs.ranking import describe_lead, has_seeds
from truetune.runs.results.card import code
from truetune.tracking import store
from truetune.tracking.review import description_tags

SWEEP_TAG = "truetune.sweep_id"
PARENT_TAG = "mlflow.parentRunId"
_creating = threading.Lock()  # each trial's tracker is a thread


def parent_run(client: Any, experiment_id: str, sweep: dict[str, Any]) -> str:
    """Finds or creates the run of a sweep, given its `id` and `name`. Returns the run's id."""
    with _creating:
        if found := client.search_runs([experiment_id], f"tags.`{SWEEP_TAG}` = '{int(sweep['id'], 16):032x}'"):
            return found[0].info.run_id
        tags = {SWEEP_TAG: sweep["id"], "mlflow.source.name": "truetune sweep"}
        return client.create_run(experiment_id, tags=tags, run_name=sweep["name"]).info.run_id


def _send_lead(client: Any, run: str, result: dict[str, Any]) -> None:
    """Sends the winning setting's mean and spread over its seeds, and its lead over the next."""
    metric, winner, lead = result["best_by"], result["settings"][0], result["lead"]
    figures = {"mean": winner["mean"], "spread": winner["spread"], "lead": lead["by"] if lead else None}
    for name, value in figures.items():
        if value is not None:
            client.log_metric(run, f"best_{metric}_{name}", value)
    verdict = json.dumps(lead["is_more_than_spread"]) if lead else "unknown"
    client.set_tag(run, "truetune.lead_is_more_than_spread", verdict)


def publish_sweep(
    sweep: dict[str, Any], result: dict[str, Any] | None, uri: str, experiment: str, warn: Callable[[str], None]
) -> None:
    """Ends the parent run, with sweep.json's content and the winner's values, or with no `result` as killed."""

    def publish() -> None:
        client, experiment_id = store.connect(uri, experiment)
        run = parent_run(client, experiment_id, sweep)
        if not result:
            return client.set_terminated(run, "KILLED")
        # An error may quote a row, so it goes only where `mlflow.rows` lets it: to the trial's own run.
        trials = [trial | {"cause": trial.get("cause") and "See the trial's run."} for trial in result["trials"]]
        client.log_dict(run, result | {"trials": trials}, "sweep.json")
        for best in (trial for trial in result["trials"] if trial["output"] == result["best"]):
            client.log_metric(run, f"best_{result['best_by']}", best["score"])
            client.set_tag(run, "truetune.best", best["output"])
            client.set_tag(run, "truetune.best_overrides", json.dumps(best["overrides"]))
            values = " ".join(f"{key}={value}" for key, value in best["overrides"].items())
            figures = f"has {code(values, 600)}, with {code(result['best_by'])} {best['score']:.4f}."
            text = f"**The best trial** {figures}"
            if has_seeds(result):
                _send_lead(client, run, result)
                text = f"{describe_lead(result)}\n\n**The best trial of that setting** {figures}"
            for tag in description_tags(client, run, text).items():
                client.set_tag(run, *tag)
        client.set_terminated(run, "FINISHED" if result["best"] else "FAILED")

    try:
        store.retrying(publish)
    except Exception as error:  # as for a run, a failing store only causes a warning
        warn(f"MLflow lacks the sweep's result ({store.describe_outage(error, uri)}). Run the same command again.")
