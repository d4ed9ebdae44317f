"""A run's model/ as its one logged model in MLflow."""

import tempfile
from pathlib import Path

from truetune.tracking.mlflow_run import MlflowRun


def log_model(run: MlflowRun, step: int) -> None:
    """Takes `mlflow.transformers.log_model`'s steps one at a time, so that a crash between any two
    leaves a model that the next call completes."""
    from mlflow.entities import LoggedModelOutput

    client = run.client
    found = client.search_logged_models([run.experiment_id], f"source_run_id = '{run.id}'")
    model = found[0] if found else client.create_logged_model(run.experiment_id, "model", run.id)
    outputs = client.get_run(run.id).outputs
    if not (outputs and outputs.model_outputs):
        client.log_outputs(run.id, [LoggedModelOutput(model.model_id, step)])
    if model.status != "READY":
        _upload(run, model.model_id, model.artifact_location)
        client.finalize_logged_model(model.model_id, "READY")
    if name := run.record["job"]["mlflow"]["registered_model"]:
        _register(run, name, model.model_id, model.artifact_location)


def _upload(run: MlflowRun, model_id: str, location: str) -> None:
    import mlflow.transformers
    from mlflow.models import Model

    versions = run.record["versions"]
    with tempfile.TemporaryDirectory(prefix="truetune-") as scratch:
        packaged = str(Path(scratch, "model"))
        mlflow.transformers.save_model(
            str(run.folder.model),
            packaged,
            task="text-generation",
            mlflow_model=Model(artifact_path=location, run_id=run.id, model_uuid=model_id, model_id=model_id),
            # Left to infer these, MLflow imports torchvision.
            pip_requirements=[f"{name}=={versions[name].partition('+')[0]}" for name in ("torch", "transformers")],
        )
        run.client.log_model_artifacts(model_id, packaged)


def _register(run: MlflowRun, name: str, model_id: str, location: str) -> None:
    from mlflow import MlflowException

    if any(version.name == name for version in run.client.search_model_versions(f"run_id = '{run.id}'")):
        return
    try:
        run.client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # A SQL store would look a models:/ source up under the process's global tracking URI, not its own.
    run.client.create_model_version(name, location, run.id, model_id=model_id)
