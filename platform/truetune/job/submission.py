"""Checks paths under `ray job submit` and in Ray Train's workers, where the current directory is a temporary one."""

import re
from pathlib import Path

from truetune.errors import InputError
from truetune.storage.location import AnyPath

RAYS_FOLDER = "/runtime_resources/working_dir_files/"
# Ray Train starts each worker in a folder of this form, which is on its own node and goes with the Ray session.
WORKERS_FOLDER = re.compile(r"/session_\d{4}-[\d_-]+/artifacts/")


def is_temporary(path: AnyPath) -> bool:
    """Returns whether the path is in a folder that Ray has made, and will delete."""
    resolved = f"{path.resolve()}/"
    return RAYS_FOLDER in resolved or bool(WORKERS_FOLDER.search(resolved))


def why_not_uploaded(path: AnyPath) -> str | None:
    """Returns the likely cause and the fix if `path` is missing from the uploaded folder, and otherwise None."""
    if not is_temporary(path) or path.exists():
        return None
    if RAYS_FOLDER not in f"{path.resolve()}/":
        return "is not in the folder that Ray Train starts a worker in. Give an absolute path, or a URI."
    return (
        "is not in the job's upload, which leaves out whatever .gitignore, .rayignore or the runtime env's "
        "excludes name. Stop ignoring it, or put it where every node can read it, such as s3://bucket/."
    )


def refuse_temporary_results(output: AnyPath, mlflow_database: Path | None) -> None:
    faults = []
    if is_temporary(output):
        faults.append((f"output ({output})", "output to a URI such as s3://bucket/run or a path on a shared disk"))
    if mlflow_database and is_temporary(mlflow_database):
        faults.append(("MLflow's store", "mlflow.tracking_uri or MLFLOW_TRACKING_URI to an MLflow server"))
    if faults:
        what, fixes = zip(*faults, strict=True)
        raise InputError(
            f"{' and '.join(what)} would be inside the job's temporary working directory, which Ray deletes. "
            f"Set {', and '.join(fixes)}."
        )
