"""Fetches a model to a worker's node, and checks that it is the one on record."""

from dataclasses import replace

from truetune.distributed.group import ALONE, Group
from truetune.errors import InputError
from truetune.job.base_model import fetch_weights, find_model
from truetune.job.hashes import mismatches
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Source
from truetune.launch.cluster.visibility import this_node
from truetune.runs.record import RunRecord


def model_on_this_node(base: ModelFiles, record: RunRecord, fetches: bool = True, group: Group = ALONE) -> ModelFiles:
    """Returns the model with this node's folder. One worker of each node `fetches`, and the rest wait for it."""
    if fetches:
        try:
            here = _find(base)
            fetch_weights(here)
        except InputError as error:
            raise InputError(f"On {this_node()}: {error}") from None
        start = record.get("start") if base.section == "model" else None
        if faults := mismatches(here.folder, start or record["pins"][base.section]["files"]):
            raise InputError(
                f"{base.section}.name: on {this_node()}, {here.folder} isn't the model that the run began "
                f"with: {faults[0]}. Put that model back; or, if the folder is a cache, delete it."
            )
    group.wait()
    return _find(base)


def _find(base: ModelFiles) -> ModelFiles:
    source = Source(name=base.name, revision=base.revision, trust_remote_code=base.trust_remote_code)
    return replace(base, folder=find_model(source, base.section).folder)
