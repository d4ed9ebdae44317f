"""Decides whether a store gets the text of rows and of answers to them, and what it gets in their place if not.

Any free text may quote a row: a log, a warning, an error. So only what is known to hold none is sent.
"""

import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from truetune.runs.record import RunRecord
from truetune.signals.digest import Problem
from truetune.storage.loopback import is_loopback
from truetune.tracking.store import database_of

HELD_BACK = "(held back, since it may quote a row)"
# The parts of run.json that are settings, hashes and figures.
RECORD_WITHOUT_ROWS: dict[str, Any] = dict.fromkeys(
    "format_version run_id started job identity pins kinds auto_class appends_eos used peft_targets start device "
    "versions last_device changes failed_scorer corrected_scorers "
    "outputs saved_in_fp32 gguf experiments registered".split(),
    True,
) | {
    "prompting": {"format_version", "chat", "pair_tokens", "prompt_template", "chat_template_kwargs", "new_tokens"},
    "sweep": {"id", "name", "overrides", "withheld", "pauses"},
}
_FIGURES_ONLY = re.compile(r"(loss|grad_norm) (is -?(nan|inf)|jumped to [\d.e+-]+(, after about [\d.e+-]+)?)\.")


def gets_rows(setting: bool | None, uri: str, artifact_uri: str) -> bool:
    """Returns `mlflow.rows` if the job sets it, and else whether the store and its artifacts are on this machine."""
    if setting is not None:
        return setting
    artifacts = urlsplit(artifact_uri)
    is_beside_the_store = artifacts.scheme in ("", "file", "mlflow-artifacts") and not artifacts.netloc
    is_served_here = artifacts.scheme in ("http", "https", "mlflow-artifacts") and is_loopback(artifact_uri)
    return (database_of(uri) is not None or is_loopback(uri)) and (is_beside_the_store or is_served_here)


def record_to_send(record: RunRecord, with_rows: bool) -> dict[str, Any]:
    """Returns the version of run.json that may be sent to an MLflow store."""
    return record.model_dump(mode="json", include=None if with_rows else RECORD_WITHOUT_ROWS)


def failure_to_send(failure: dict[str, Any], with_rows: bool) -> dict[str, Any]:
    """Returns the version of failure.json that may be sent to an MLflow store."""
    if with_rows:
        return failure
    return {"status": failure["status"], "cause": HELD_BACK, "timestamp": failure.get("timestamp")}


def problems_to_send(problems: list[Problem], with_rows: bool) -> list[Problem]:
    """Returns the problems to send to MLflow. If it gets no rows, each has only its kind, its step and its count."""
    return [
        problem if with_rows or _FIGURES_ONLY.fullmatch(problem.message) else replace(problem, message=HELD_BACK)
        for problem in problems
    ]
