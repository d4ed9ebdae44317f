"""Downloads one split of a data set on the Hugging Face hub, at one commit."""

import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from truetune.data.importing.readers.formats import SUFFIXES, suffix_of
from truetune.data.importing.shards import choose_shards, in_order, refuse_missing_shards
from truetune.data.importing.source_row import Notes, ReadOptions, SourceFile
from truetune.errors import InputError, StorageError, quote
from truetune.job.hub import Repository, ask_hub
from truetune.storage.local import LocalPath

PREFIX = "hf://datasets/"
_NAME = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<within>.+))?")


def names_a_data_set(name: str) -> bool:
    """Returns whether a name is a hub's URI, or an id such as org/name that can't be meant as a path here."""
    if name.startswith(PREFIX):
        return True
    match = _NAME.fullmatch(name)
    return bool(match and not match["within"] and suffix_of(name) not in SUFFIXES and not Path(name).parent.exists())


def hub_files(
    name: str, revision: str | None, subset: str | None, reading: ReadOptions, notes: Notes
) -> list[SourceFile]:
    from huggingface_hub import HfApi, hf_hub_download

    if not (match := _NAME.fullmatch(name.removeprefix(PREFIX))):
        raise InputError(f"{name}: isn't a data set's address. Write it like {PREFIX}org/name@revision/file.")
    if revision and match["revision"] not in (None, revision):
        raise InputError(f"--revision: {name} already names another. Keep one of them.")
    id, api = match["id"], HfApi()
    asked = Repository(id, revision or match["revision"], name, "--revision", "data set", "a file or a folder")
    try:
        info = ask_hub(asked, lambda: api.dataset_info(id, revision=asked.revision))
    except (InputError, StorageError) as error:
        if name.startswith(PREFIX) or asked.revision:
            raise
        raise InputError(f"{name}: is missing: there is no such file or folder. And {error}") from None
    where = f"{id}@{info.sha}"
    names = ask_hub(asked, lambda: api.list_repo_files(id, repo_type="dataset", revision=info.sha))
    configs = info.card_data.get("configs") if info.card_data else None
    patterns: list[str] = []
    is_loose = False
    if within := match["within"]:
        chosen = _matching(where, names, [within, f"{within.rstrip('/')}/**"])
        is_loose = any(_matches(each, within) for each in chosen)
        if not is_loose:  # a folder
            chosen = choose_shards(where, chosen, subset, reading, notes)
    elif not configs:
        chosen = choose_shards(where, names, subset, reading, notes)
    else:
        config = _config(where, configs, subset)
        folder = PurePosixPath(str(config.get("data_dir") or ""))
        if patterns := [str(folder / each) for each in _listed(where, config, reading.split or "train")]:
            chosen = in_order({name for pattern in patterns for name in _matching(where, names, [pattern])})
            refuse_missing_shards(where, chosen, reading)
        elif folder.parts:
            inside = [name.removeprefix(f"{folder}/") for name in _matching(where, names, [f"{folder}/**"])]
            chosen = [f"{folder}/{name}" for name in choose_shards(f"{where}/{folder}", inside, None, reading, notes)]
        else:
            chosen = choose_shards(where, names, subset, reading, notes)
    if asked.revision != info.sha:
        notes.warn(where, f"{id} may change. To import these rows again, name it as {where}.")

    def download(file: str) -> SourceFile:
        path = ask_hub(asked, lambda: hf_hub_download(id, file, repo_type="dataset", revision=info.sha))
        return SourceFile(LocalPath(path), f"{where}/{file}", Path(file).name, bool(patterns), is_loose)

    return list(map(download, chosen))


def _matching(where: str, names: list[str], patterns: list[str]) -> list[str]:
    if not (found := [name for name in names if any(_matches(name, pattern) for pattern in patterns)]):
        raise InputError(f"{where}: has no file {quote(patterns[0])}. Check the name.")
    return in_order(found)


def _matches(name: str, pattern: str) -> bool:
    """Returns whether a file's name fits a glob, in which only ** passes through folders."""
    (part, _, rest), (head, _, tail) = name.partition("/"), pattern.partition("/")
    if head == "**":
        return not tail or _matches(name, tail) or (bool(rest) and _matches(rest, pattern))
    return fnmatchcase(part, head) and (_matches(rest, tail) if rest and tail else rest == tail)


def _config(where: str, configs: list[dict[str, Any]], subset: str | None) -> dict[str, Any]:
    """Returns what the data set's card says of the subset that is asked for, or of its default one."""
    named = {str(config.get("config_name", "default")): config for config in configs}
    usual = [name for name, config in named.items() if config.get("default") or name == "default" or len(named) == 1]
    if (chosen := subset or next(iter(usual), None)) not in named:
        raise InputError(f"{where}: pass --subset with one of its subsets, {quote(list(named), 300)}.")
    return named[chosen]


def _listed(where: str, config: dict[str, Any], split: str) -> list[str]:
    """Returns the patterns of a split's files, if the data set's card lists them."""
    splits: dict[str, list[str]] = {}
    for entry in _as_list(config.get("data_files") or []):
        entry = entry if isinstance(entry, dict) else {"path": entry}
        splits.setdefault(entry.get("split", "train"), []).extend(_as_list(entry.get("path")))
    if splits and split not in splits:
        raise InputError(f"{where}: has no split {quote(split)}. Pass --split with one of {quote(list(splits), 300)}.")
    return list(map(str, splits.get(split, [])))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
