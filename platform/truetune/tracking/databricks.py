"""Where Databricks and Unity Catalog differ from MLflow's own server."""

import os
import re
from functools import cache

from truetune.errors import InputError, quote

MAX_TAG_LENGTH = 256  # of a model version's tag in Unity Catalog


def is_databricks(uri: str) -> bool:
    return uri.partition(":")[0] == "databricks"


def has_catalog(tracking_uri: str) -> bool:
    """Returns whether the registry is Unity Catalog, as it is by default for a store on Databricks."""
    registry = os.environ.get("MLFLOW_REGISTRY_URI")
    return registry.partition(":")[0] in ("databricks-uc", "uc") if registry else is_databricks(tracking_uri)


def check_model_name(tracking_uri: str, name: str | None, key: str) -> None:
    if name and has_catalog(tracking_uri) and not re.fullmatch(r"""[^.\s'"]+(\.[^.\s'"]+){2}""", name):
        raise InputError(f"{key}: Unity Catalog takes no name like {quote(name)}. Write it as catalog.schema.model.")


def experiment_name(uri: str, name: str) -> str:
    """On Databricks an experiment's name is a path. One that isn't goes in the user's own folder."""
    return f"/Users/{_user(uri)}/{name}" if is_databricks(uri) and not name.startswith("/") else name


def catalog_tags(tags: dict[str, str]) -> dict[str, str]:
    return {re.sub(r"\W", "_", name): value[:MAX_TAG_LENGTH] for name, value in tags.items()}


@cache
def _user(uri: str) -> str:
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    response = http_request_safe(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    return str(response.json()["userName"])
