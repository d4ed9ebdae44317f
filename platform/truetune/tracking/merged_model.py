"""Records the output of `truetune merge` in MLflow as a run, a logged model and a registered version."""

import hashlib
import json
from importlib.metadata import version

from truetune.export.merge.writing import LOG, METADATA
from truetune.job.base_model import folder_pin
from truetune.job.schema import Mlflow
from truetune.runs.folder import read_json
from truetune.storage.location import Location
from truetune.storage.uris import without_credentials
from truetune.tracking.databricks import has_catalog
from truetune.tracking.logged_model import LIBRARIES, ModelUpload, log_model, register
from truetune.tracking.store import connect, reporting_outage, request_timeout

TAG = "truetune.merge"
TIMEOUT_S = 60


def register_merged(folder: Location, settings: Mlflow) -> str:
    """Registers the merged model and returns its version. The same files, in any folder, give the same version."""
    made, uri, name = read_json(folder / METADATA), str(settings.tracking_uri), str(settings.registered_model)
    key = hashlib.sha256(json.dumps(made["output_sha256"], sort_keys=True).encode()).hexdigest()
    inputs = made["input_sha256"]
    tags = {
        "base_model": made["base_model"],
        "base_model.pin": made["base_revision"] or folder_pin(inputs["base_model"]),
        "adapters": json.dumps(made["adapters_merged"]),
        "adapters.pins": json.dumps(list(map(folder_pin, inputs["adapters"]))),
        "dtype": made["dtype"],
    }
    problem = f"{folder} is merged, but {without_credentials(uri)} didn't take it"
    with reporting_outage(uri, "Run the same command again to register it.", problem):
        client, experiment_id = connect(uri, settings.experiment)
        with request_timeout(TIMEOUT_S):
            if not has_catalog(uri):  # which can't be searched by a tag; `register` finds the run's own version
                for found in client.search_model_versions(f"tags.`{TAG}` = '{key}'"):
                    if found.name == name:
                        return str(found.version)
            runs = client.search_runs([experiment_id], f"tags.`{TAG}` = '{key}'")
            run_tags = {TAG: key, "mlflow.source.name": "truetune merge"}
            run = runs[0] if runs else client.create_run(experiment_id, None, run_tags, folder.name)
            for file in (METADATA, LOG):
                with (folder / file).local_copy() as copy:
                    client.log_artifact(run.info.run_id, str(copy))
            scratch = folder.parent / f".{folder.name}.package.partial"
            versions = {library: version(library) for library in LIBRARIES}
            upload = ModelUpload(client, experiment_id, run.info.run_id, folder, scratch, versions)
            model = log_model(upload, 0)
            client.set_terminated(run.info.run_id)
            return register(upload, model, name, tags | {"merge": key})
