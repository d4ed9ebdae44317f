"""A copy of a finished run that no store has heard of."""

import json
import uuid

from tests.finished import read_json


def unsent_copy(run, folder, uri):
    """Its model is registered under its run id."""
    copy = run.copy(folder)
    record = read_json(folder / "run.json") | {"run_id": uuid.uuid4().hex}
    record["job"]["mlflow"] |= {"tracking_uri": uri, "registered_model": record["run_id"]}
    (folder / "run.json").write_text(json.dumps(record))
    return copy
