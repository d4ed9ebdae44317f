"""Fetches a model to a worker's node, and checks that it is the one on record."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from truetune.distributed.group import ALONE, Group
from truetune.errors import InputError, StorageError
from truetune.job.base_model import fetch_weights, find_model
from truetune.job.hashes import mismatches
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Source
from truetune.runs.record import RunRecord

REPORT_EVERY_S = 1.0


def model_on_this_node(
    base: ModelFiles, record: RunRecord, node: str, fetches: bool = True, group: Group = ALONE
) -> ModelFiles:
    """Returns `base` with the path of its files on this node, once they are fetched and checked.

    Every worker calls it, and one worker on each node passes `fetches=True`. The download runs on a thread while the
    workers ask each other every second whether any is still busy, so a long download can't hit the group's timeout.
    """
    thread = ThreadPoolExecutor(1, "model")
    fetching = [thread.submit(_fetch_and_check, base, record, node)] if fetches else []
    thread.shutdown(wait=False)
    while True:
        done, busy = wait(fetching, REPORT_EVERY_S)
        for fetch in done:
            fetch.result()
        if not group.any(busy):
            return _find(base)


def _fetch_and_check(base: ModelFiles, record: RunRecord, node: str) -> None:
    """Downloads the model's weights, and raises if any file's hash isn't the one in the run's record."""
    try:
        here = _find(base)
        fetch_weights(here)
    except (InputError, StorageError) as error:
        raise type(error)(f"On {node}: {error}") from None
    start = record.start if base.section == "model" else None
    if faults := mismatches(here.folder, start or record.pins.models[base.section].files):
        raise InputError(
            f"{base.name_setting}: on {node}, {here.folder} isn't the model that the run began "
            f"with: {faults[0]}. Put that model back; or, if the folder is a cache, delete it."
        )


def _find(base: ModelFiles) -> ModelFiles:
    """Returns `base` with the folder that holds its config and tokenizer on this node."""
    source = Source(name=base.name, revision=base.revision, trust_remote_code=base.trust_remote_code)
    return replace(base, folder=find_model(source, base.section).folder)
