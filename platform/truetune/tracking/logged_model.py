"""Uploads a model folder as an MLflow run's one logged model, and registers it as a model version."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from truetune.data.prompting import Prompting, prompting_in
from truetune.errors import TruetuneError, quote
from truetune.export.merge.adapters import CONFIG, WEIGHTS
from truetune.export.merge.quantisation import QUANTISATION
from truetune.job.base_model import folder_pin
from truetune.job.model_files import public_name
from truetune.job.model_head import saved_head
from truetune.runs.folder import read_json
from truetune.runs.outputs.files import GGUF_FILE, require_whole
from truetune.runs.record import read_record, write_record
from truetune.runs.results.card import code
from truetune.runs.results.registration import faults_of
from truetune.runs.results.verdict import figure_prefix, has_validation, is_dead, task_changes
from truetune.storage.location import Location, files_in
from truetune.tracking.databricks import catalog_tags, has_catalog
from truetune.tracking.mlflow_run import MlflowRun
from truetune.tracking.review import NOTE
from truetune.tracking.serving_files import add_serving
from truetune.tracking.store import request_timeout

NAME = "model"
VERSIONS = "mlflow.modelVersions"
LIBRARIES = ("torch", "transformers")
SLOWEST_STORE = 10 * 2**20  # bytes a second; a server is silent while it passes a file on to its bucket
MAX_TAG_LENGTH = 5000
PARAMS: list[tuple[Any, ...]] = [
    ("max_new_tokens", "long", 256),
    ("do_sample", "boolean", False),
    ("temperature", "double", 1.0),
    ("top_p", "double", 1.0),
    ("max_tokens", "long", 0),  # a chat request's name for max_new_tokens
    ("raw", "boolean", False),
]


class NotRegistered(TruetuneError):
    """The registry has refused a model, or didn't answer. It may be another server than the run's store."""


@dataclass(frozen=True)
class ModelUpload:
    client: Any
    experiment_id: str
    run_id: str
    folder: Location
    scratch: Location  # for a copy of the model, which /tmp may have no room for
    versions: dict[str, str]  # of the libraries that it needs
    prompting: Prompting | None = None  # by default, what the folder holds
    files: Collection[str] | None = None  # of the folder's, those to send; by default all


def log_run_model(run: MlflowRun, summary: dict[str, Any]) -> None:
    """Logs a finished run's model and its adapter, if they are whole, and registers the model if it is fit for that."""
    from mlflow.entities import Metric

    folder, record, step = run.folder, read_record(run.folder), summary["kept_step"]
    if summary["diverged"] is None and (config := folder.model / "config.json").exists():
        settings = read_json(config)
        vocabulary = settings.get("text_config", settings).get("vocab_size", 1)
        summary = summary | {"diverged": is_dead(summary, record.job.method, vocabulary)}
    scratch, files = folder.scratch("package"), record.outputs.get("model")
    upload = ModelUpload(
        run.client, run.experiment_id, run.id, folder.model, scratch, record.versions, record.prompting, files
    )
    model = log_model(upload, step, before_upload=lambda: require_whole(folder, "model"))
    pins, outputs = record.pins, record.outputs
    about = f"{code(public_name(pins.model.name))} as the run {code(record.job.name)} trained it."
    figures = summary.get("shipped_val") or summary["final_val"]
    split = "Validation" if has_validation(summary) else "Train"
    method = record.job.method
    first, last = method.headline_of(summary["initial_val"]), method.headline_of(summary["final_val"] | figures)
    about += f" {split} {method.headline} {first:.4f} → {last:.4f}."
    shown = {method.headline: last, "perplexity": figures["perplexity"], method.accuracy_name: figures["accuracy"]}
    shown |= {each.name: figures[each.name] for each in task_changes(summary) if each.name in figures}
    about += "".join(f" {each.name} {each.figures.replace('->', '→')}." for each in task_changes(summary))
    verdicts, prefix = dict.fromkeys(faults_of(summary), "true"), figure_prefix(summary)
    run.client.set_logged_model_tags(model.model_id, {NOTE: about} | {f"truetune.{name}": "true" for name in verdicts})
    run.tag(verdicts)
    if not run.client.get_logged_model(model.model_id).metrics:
        at = model.creation_timestamp
        metrics = [Metric(f"shipped_{prefix}_{name}", shown[name], at, step, model_id=model.model_id) for name in shown]
        run.client.log_batch(run.id, metrics=metrics, synchronous=True)
    run.send_output("adapter")
    if "gguf" in outputs:
        sent = run.client.get_run(run.id).data.tags.get("truetune.gguf.sha256")
        run.send_output("gguf", has_changed=sent != outputs["gguf"][GGUF_FILE])
        run.tag({"gguf.sha256": outputs["gguf"][GGUF_FILE]})
    if (name := record.job.mlflow.registered_model) and not verdicts:
        adapter = outputs.get("adapter")
        adapters = (
            [folder_pin({file: adapter[file] for file in (CONFIG, WEIGHTS, QUANTISATION) if file in adapter})]
            if adapter
            else []
        )
        tags = {
            "base_model": public_name(pins.model.name),
            "base_model.pin": pins.model.pin,
            "adapters": json.dumps([public_name(str(folder.adapter))] if adapter else []),
            "adapters.pins": json.dumps(adapters),
        }
        tags |= {f"data.{key}.sha256": pin.sha256 for key, pin in pins.manifests.items()}
        if teacher := pins.teacher:
            tags |= {"teacher": public_name(teacher.name), "teacher.pin": teacher.pin}
        tags |= {f"{prefix}_{key}": f"{value:.6g}" for key, value in shown.items()}
        address = f"models:/{name}/{register(upload, model, name, tags, about)}"
        if record.registered != address:
            write_record(folder, record, registered=address)


def log_model(upload: ModelUpload, step: int, before_upload: Callable[[], None] = lambda: None) -> Any:
    """Returns the run's logged model, after creating and uploading it if need be.

    Takes `mlflow.transformers.log_model`'s steps one at a time, so that the next call completes what a crash left.
    """
    from mlflow.entities import LoggedModelOutput

    client = upload.client
    found = client.search_logged_models([upload.experiment_id], f"source_run_id = '{upload.run_id}'")
    outputs = client.get_run(upload.run_id).outputs
    linked = {output.model_id for output in outputs.model_outputs} if outputs else set()
    ours = sorted((each for each in found if each.name == NAME), key=lambda each: each.model_id not in linked)
    if not (ours and ours[0].status == "READY"):
        before_upload()
    model, *duplicates = ours or [client.create_logged_model(upload.experiment_id, NAME, upload.run_id)]
    for duplicate in duplicates:
        if duplicate.status == "PENDING":  # from a request that a hanging server acted on late
            client.delete_logged_model(duplicate.model_id)
    if model.model_id not in linked:
        client.log_outputs(upload.run_id, [LoggedModelOutput(model.model_id, step)])
    if model.status != "READY":
        _send_files(upload, model.model_id, model.artifact_location)
        client.finalize_logged_model(model.model_id, "READY")
    return model


def _send_files(upload: ModelUpload, model_id: str, location: str) -> None:
    import mlflow.transformers
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType

    with upload.scratch.scratch_folder() as packaged, upload.folder.local_copy() as model:
        prompting = upload.prompting or prompting_in(model)
        # An answer goes on from the request's text only if nothing was put around that.
        echoes = not (prompting and (prompting.chat or prompting.prompt_template))
        params = [ParamSpec(*each) for each in (*PARAMS, ("return_full_text", "boolean", echoes))]
        mlflow.transformers.save_model(
            str(model),
            str(packaged),
            task="text-classification" if saved_head(model) else "text-generation",
            # MLflow ignores, in silence, any param of a request that the signature doesn't list.
            # With inputs, it would make a table of each request. Without outputs, Unity Catalog refuses the model.
            signature=ModelSignature(None, Schema([ColSpec(AnyType())]), ParamSchema(params)),
            mlflow_model=Model(artifact_path=location, run_id=upload.run_id, model_uuid=model_id, model_id=model_id),
            # Left to infer these, MLflow imports torchvision.
            pip_requirements=[f"{name}=={upload.versions[name].partition('+')[0]}" for name in LIBRARIES]
            + (["pillow", "num2words"] if prompting and prompting.images else []),
        )
        (packaged / "LICENSE.txt").unlink(missing_ok=True)  # MLflow's note that it found none, with the model's path
        for name, path in files_in(packaged / "model").items():
            if upload.files and name not in upload.files:  # the user has put it there since
                path.unlink()
        add_serving(packaged, prompting)
        largest = max(path.stat().st_size for path in packaged.rglob("*"))
        with request_timeout(largest // SLOWEST_STORE):
            upload.client.log_model_artifacts(model_id, str(packaged))


def register(upload: ModelUpload, model: Any, name: str, tags: dict[str, str], description: str | None = None) -> str:
    """Returns the run's version of the registered model `name`, creating it only if there is none."""
    from mlflow import MlflowException

    try:
        version = _version_of_run(upload, name) or _new_version(upload, model, name, tags, description)
    except MlflowException as error:
        raise NotRegistered(f"the model wasn't registered as {quote(name)}: {error.message}") from error
    return _link(upload.client, model, version)


def _version_of_run(upload: ModelUpload, name: str) -> Any:
    from mlflow import MlflowException

    by_name, token = has_catalog(upload.client.tracking_uri), None  # Unity Catalog can be searched in no other way
    query = f"name = '{name}'" if by_name else f"run_id = '{upload.run_id}'"
    while True:
        try:
            page = upload.client.search_model_versions(query, page_token=token)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                raise
            return None
        found = next((each for each in page if (each.name, each.run_id) == (name, upload.run_id)), None)
        if found or not (token := page.token):
            return found


def _new_version(upload: ModelUpload, model: Any, name: str, tags: dict[str, str], description: str | None) -> Any:
    from mlflow import MlflowException

    client = upload.client
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    ours = {f"truetune.{key}": value[:MAX_TAG_LENGTH] for key, value in tags.items()}
    ours = catalog_tags(ours) if has_catalog(client.tracking_uri) else ours
    # A SQL store would look a models:/ source up under the process's global tracking URI, not its own.
    return client.create_model_version(
        name, model.artifact_location, upload.run_id, ours, description=description, model_id=model.model_id
    )


def _link(client: Any, model: Any, version: Any) -> str:
    """Tags the logged model with its version, or its page would call it unregistered. Returns the version."""
    versions = json.loads(model.tags.get(VERSIONS, "[]"))
    own = {"name": version.name, "version": version.version}
    if own not in versions:
        client.set_logged_model_tags(model.model_id, {VERSIONS: json.dumps([*versions, own])})
    return str(version.version)
