"""Downloads from the Hugging Face hub, and tells a wrong name from a gated model, no network and an outage."""

from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, TypeVar

from truetune.errors import InputError, OutageError, StorageError, TruetuneError, first_line, quote
from truetune.job.model_files import ModelFiles
from truetune.job.submission import why_not_uploaded
from truetune.storage.retries import retrying

T = TypeVar("T")
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Repository(NamedTuple):
    """What is asked of the hub, as messages call it."""

    name: str
    revision: str | None
    where: str  # such as 'model.name: "org/name"'
    revision_key: str
    kind: str = "model"
    otherwise: str = "a folder"  # what else the name could have been


def download_file(base: ModelFiles, name: str) -> Path:
    """Returns one of the model's files in the cache, whose folder is named after the commit."""
    from huggingface_hub import hf_hub_download

    return Path(_ask(base, lambda: hf_hub_download(base.name, name, revision=base.revision)))


def has_file(base: ModelFiles, name: str) -> bool:
    """Returns whether the hub or the cache has this file. For a model that is in the cache, it waits out no outage."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def download() -> str:
        return hf_hub_download(base.name, name, revision=base.revision)

    with suppress(InputError, StorageError):
        is_cached = _ask(base, lambda: try_to_load_from_cache(base.name, "config.json", revision=base.revision))
        return bool(_ask(base, download, retries=not isinstance(is_cached, str)))
    return False


def download_matching(base: ModelFiles, patterns: list[str]) -> Path:
    """Returns the model's folder in the cache, once it has the top-level files that match."""
    from huggingface_hub import HfApi, hf_hub_download, is_offline_mode, snapshot_download

    def download() -> Path:
        folder = Path(
            snapshot_download(base.name, revision=base.revision, allow_patterns=patterns, ignore_patterns="*/*")
        )
        if is_offline_mode() or _cached_listing(base.name, folder.name):
            return folder
        # The hub didn't list the files, and the library has returned whatever the cache holds, without a word.
        try:
            names = HfApi().list_repo_files(base.name, revision=folder.name)
        except Exception as error:
            held = set(_matching([path.name for path in folder.iterdir()], patterns)) - {"config.json"}
            if held and _is_unreachable(error):  # such as a cache that transformers filled
                return folder
            raise
        for name in _matching(names, patterns):
            hf_hub_download(base.name, name, revision=folder.name)
        return folder

    return _ask(base, download)


def download_if_possible(base: ModelFiles, patterns: list[str]) -> None:
    """Adds the matching files to a folder that `download_matching` returned. It waits out no fault, and raises none."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.utils import httpx

    with suppress(OSError, httpx.HTTPError):
        for name in _matching(_cached_listing(base.name, str(base.revision)), patterns):
            if not (base.folder / name).exists():
                get_hf_file_metadata(hf_hub_url(base.name, name, revision=base.revision))  # fails without retrying
                hf_hub_download(base.name, name, revision=base.revision)


def _cached_listing(name: str, commit: str) -> list[str]:
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    return []


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if "/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns)]


def _ask(base: ModelFiles, request: Callable[[], T], retries: bool = True) -> T:
    where = f"{base.name_setting}: {quote(base.name, 300)}"
    return ask_hub(Repository(base.name, base.revision, where, base.revision_setting), request, retries)


def ask_hub(asked: Repository, request: Callable[[], T], retries: bool = True) -> T:
    """Returns the request's result, waiting out an outage. Raises our error for any other fault of the hub's."""

    def once() -> T:
        try:
            return request()
        except Exception as error:
            if ours := _explained(asked, error):
                raise ours from None
            raise

    if not retries:
        return once()
    return retrying(
        once, "the hub", f"Try again later; or, if the {asked.kind} is whole in the cache, set HF_HUB_OFFLINE=1."
    )


def _is_unreachable(error: BaseException) -> bool:
    from huggingface_hub.utils import httpx

    return isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.UnsupportedProtocol))


def _explained(base: Repository, error: BaseException) -> TruetuneError | None:
    """Returns our error for the library's, or None if it isn't about the hub, as when the disk is full."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # the library that this release of the hub uses

    where = base.where
    # Under `ray job submit`, what looks like a hub id may be a folder that stayed behind.
    as_folder = f" As a folder, it {cause}" if (cause := why_not_uploaded(Path(base.name))) else ""
    at = f" at revision {quote(base.revision)}" if base.revision else ""
    uncached = f"is not {base.otherwise}, is not whole in the cache{at}"
    if isinstance(error, errors.LocalEntryNotFoundError):  # which stands for whatever kept the hub from answering
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{where} is gated. Accept its terms on the hub, and set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(
            f"{base.revision_key}: {base.name} has no revision {quote(base.revision)}. Correct it or leave it out."
        )
    if isinstance(error, (errors.HFValidationError, errors.RepositoryNotFoundError)):
        return InputError(
            f"{where} is neither {base.otherwise} nor a {base.kind} on the hub. "
            f"Check the spelling; for a private {base.kind}, set HF_TOKEN.{as_folder}"
        )
    if isinstance(error, (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)):
        return InputError(f"{where} {uncached}, and HF_HUB_OFFLINE is set. Unset it, or correct the name.{as_folder}")
    if _is_unreachable(error) or isinstance(error, errors.FileMetadataError):
        return StorageError(
            f"{where} {uncached}, and the hub can't be reached ({first_line(error)}). "
            f"Check the network, any proxy and HF_ENDPOINT.{as_folder}"
        )
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in PASSING_STATUSES or isinstance(error, httpx.TransportError):
        fault = f"HTTP {status}" if status else first_line(error)
        return OutageError(f"{where}: the hub failed ({fault}). It is down or overloaded.")
    if status in (401, 403):
        return InputError(f"{where}: the hub refused (HTTP {status}). Set HF_TOKEN to a token that may read it.")
    if status or isinstance(error, errors.EntryNotFoundError):
        return InputError(f"{where}: the hub answered: {first_line(error)}. Check the name.")
    return None
