"""A model on a worker's node: fetched there once, and the same as the one on record."""

from collections.abc import Mapping
from dataclasses import replace

import ray.train

from truetune.distributed.group import Group
from truetune.errors import InputError
from truetune.job.base_model import ModelFiles, fetch_weights, find_model
from truetune.job.hashes import mismatches
from truetune.job.schema import Source
from truetune.launch.cluster.visibility import this_node


def model_on_this_node(base: ModelFiles, recorded: Mapping[str, str], group: Group) -> ModelFiles:
    """A node's first worker does the work. The others then find it in the node's cache."""
    if ray.train.get_context().get_local_rank() == 0:
        fetch_to_this_node(base, recorded)
    group.wait()
    return _find(base)


def fetch_to_this_node(base: ModelFiles, recorded: Mapping[str, str]) -> ModelFiles:
    try:
        fetch_weights(here := _find(base))
    except InputError as error:
        raise InputError(f"On {this_node()}: {error}") from None
    if faults := mismatches(here.folder, recorded):
        raise InputError(
            f"{base.section}.name: on {this_node()}, {here.folder} isn't the model that the run began with: "
            f"{faults[0]}. Put that model back; or, if the folder is a cache, delete it."
        )
    return here


def _find(base: ModelFiles) -> ModelFiles:
    source = Source(name=base.name, revision=base.revision, trust_remote_code=base.trust_remote_code)
    return replace(base, folder=find_model(source, base.section).folder)
