"""Reads each step's lines from a run's log, so that a run which reuses the step can have them too."""

import json
from contextlib import suppress
from dataclasses import dataclass

from truetune.runs.folder import RunFolder


@dataclass
class LoggedStep:
    key: str  # its `steps_key`
    rate: float
    lines: bytes  # its `training_step` event, and that of any answers that it sampled


def logged_steps(folder: RunFolder) -> dict[int, LoggedStep]:
    """Returns the steps by their numbers. Of a step that was taken twice, the later is the one that counts."""
    steps: dict[int, LoggedStep] = {}
    for path in (each for each in folder.first_workers_logs() if each.name.endswith(".jsonl")):
        for line in path.read_bytes().split(b"\n"):
            with suppress(ValueError, LookupError, TypeError):  # a line that a crash cut off, or another kind of event
                event = json.loads(line)
                data = event["data"]
                if event["event_type"] == "training_step":
                    steps[data["step"]] = LoggedStep(data["key"], data["lr"], line + b"\n")
                elif event["event_type"] == "inference":
                    steps[data["step"]].lines += line + b"\n"
    return steps
