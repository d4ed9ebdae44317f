"""A run's model/ as its one logged model in MLflow."""

from contextlib import ExitStack
from pathlib import Path

from truetune.storage.places import local_copy, remove_tree, temporary_folder
from truetune.tracking.mlflow_run import MlflowRun
from truetune.tracking.store import request_timeout

NAME = "model"
SLOWEST_STORE = 10 * 2**20  # bytes a second; a server is silent while it passes a file on to its bucket


def log_model(run: MlflowRun, step: int) -> None:
    """Takes `mlflow.transformers.log_model`'s steps one at a time, so that a crash between any two
    leaves a model that the next call completes."""
    from mlflow.entities import LoggedModelOutput

    client = run.client
    found = client.search_logged_models([run.experiment_id], f"source_run_id = '{run.id}'")
    outputs = client.get_run(run.id).outputs
    linked = {output.model_id for output in (outputs.model_outputs if outputs else ())}
    ours = sorted((each for each in found if each.name == NAME), key=lambda each: each.model_id not in linked)
    model, *twins = ours or [client.create_logged_model(run.experiment_id, NAME, run.id)]
    for twin in twins:
        if twin.status == "PENDING":  # from a request that a hanging server acted on late
            client.delete_logged_model(twin.model_id)
    if model.model_id not in linked:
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
    with ExitStack() as stack:
        packaged = run.folder.scratch("package")  # the size of the model, which /tmp may have no room for
        if not isinstance(packaged, Path):
            packaged = stack.enter_context(temporary_folder())
        remove_tree(packaged)
        stack.callback(remove_tree, packaged)
        mlflow.transformers.save_model(
            str(stack.enter_context(local_copy(run.folder.model))),
            str(packaged),
            task="text-generation",
            mlflow_model=Model(artifact_path=location, run_id=run.id, model_uuid=model_id, model_id=model_id),
            # Left to infer these, MLflow imports torchvision.
            pip_requirements=[f"{name}=={versions[name].partition('+')[0]}" for name in ("torch", "transformers")],
        )
        largest = max(path.stat().st_size for path in packaged.rglob("*"))
        with request_timeout(largest // SLOWEST_STORE):
            run.client.log_model_artifacts(model_id, str(packaged))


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
