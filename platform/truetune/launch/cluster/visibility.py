"""Checks that every node of a cluster can reach the run's files, before any time is spent on them."""

import socket
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from truetune.errors import InputError, StorageError
from truetune.launch.cluster.capacity import room, worker_needs
from truetune.preflight.inputs import Inputs
from truetune.storage.location import Location, locate

SHARE_IT = "Use storage that every node reaches: a URI such as s3://bucket/folder, or a disk that all of them mount."


def check_nodes(inputs: Inputs) -> None:
    """Raises InputError if a node can't read the data or the models that it needs, or write the output or cache."""
    job = inputs.job
    name = f".seen-{uuid.uuid4().hex}"  # a new name, which no earlier run can have left on a node's own disk
    data = {f"{each.key}.path": each.file for manifests in inputs.manifests.values() for each in manifests.each}
    models = {
        f"{section}.name": locate(base.name) / "config.json"
        for section, base in inputs.models.items()
        if base.has_weights and not base.revision
    }
    if inputs.sources:  # several are a sweep's trials, which lie side by side
        models["--from"] = inputs.sources[0].record
    output = {"output": inputs.folder.path / name}
    cache = {}
    if job.cached_teacher:
        cache["distill.cache"] = locate(str(job.cached_teacher.cache)).absolute() / name
    needs = worker_needs(job.cluster)
    checks = []
    try:
        for marker in (output | cache).values():
            marker.write_atomically(b"")
        for node in ray.nodes():
            if node["Alive"] and "CPU" in node["Resources"]:
                # Any node with a CPU may tokenise, or read a cache. Those with room for a worker also need the rest.
                files = data | models | output | cache if room(node["Resources"], needs) else data | cache
                on_node: Any = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                checks.append(ray.remote(num_cpus=0, scheduling_strategy=on_node)(_first_fault).remote(files))
        for check in checks:
            # A node that is lost during the check is no reason to refuse the job.
            with suppress(ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
                if fault := ray.get(check):
                    raise InputError(fault)
    finally:
        for marker in (output | cache).values():
            marker.unlink(missing_ok=True)


def this_node() -> str:
    """Returns the words for the current node in a message, with its address and its host name."""
    return f"the node {ray.util.get_node_ip_address()} ({socket.gethostname()})"


def _first_fault(files: Mapping[str, Location]) -> str | None:
    """Returns a message about the first file that this node can't use, or None. `files` is keyed by job setting."""
    for key, file in files.items():
        shown = file if key.startswith("data.") else file.parent
        try:
            file.open("rb").close()
            if key in ("output", "distill.cache"):
                file.write_bytes(b"")
        except StorageError as error:
            return f"{key}: on {this_node()}, {error} Every node needs them, and not only the one that you submit from."
        except OSError as error:
            cause = "see" if isinstance(error, FileNotFoundError) else f"use ({error.strerror})"
            return f"{key}: {this_node()} can't {cause} {shown}. {SHARE_IT}"
    return None
