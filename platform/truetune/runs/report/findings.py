"""What `audit` and `report` have computed with a run's model, kept in the run's `diagnosis/`."""

import json
from contextlib import suppress
from typing import Any

from truetune.runs.folder import RunFolder, write_json
from truetune.runs.record import read_record

FORMAT_VERSION = 1


def keep_finding(folder: RunFolder, name: str, value: Any) -> None:
    """Stores a value that JSON can hold. A folder that can't be written only costs time."""
    stored = {"format_version": FORMAT_VERSION, "run_id": read_record(folder).run_id, "value": value}
    with suppress(OSError):
        write_json(folder.diagnosis / f"{name}.json", stored)


def kept_finding(folder: RunFolder, name: str) -> Any:
    """Returns a stored value, or None if it is missing, damaged, or another run's or release's."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((folder.diagnosis / f"{name}.json").read_bytes())
        if (stored["format_version"], stored["run_id"]) == (FORMAT_VERSION, read_record(folder).run_id):
            return stored["value"]
    return None
