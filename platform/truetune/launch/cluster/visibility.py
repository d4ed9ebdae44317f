"""Whether each node can reach the run's files, found out before any time is spent on them."""

import socket
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from truetune.errors import InputError, StorageError
from truetune.launch.cluster.capacity import room, worker_needs
from truetune.preflight.checks import Inputs
from truetune.storage.location import Location, locate

SHARE_IT = "Use storage that every node reaches: a URI such as s3://bucket/folder, or a disk that all of them mount."


def check_nodes(inputs: Inputs) -> None:
    """Any node with a CPU may tokenise, or read a cache. Those with room for a worker also need the rest."""
    job, name = inputs.job, f".seen-{uuid.uuid4().hex}"  # a file that no earlier run can have left on a node's own disk
    data = {f"{each.key}.path": each.file for manifests in inputs.manifests.values() for each in manifests.each}
    models = {
        f"{section}.name": locate(base.name) / "config.json"
        for section, base in inputs.models.items()
        if base.has_weights and not base.revision
    }
    output = {"output": inputs.folder.path / name}
    cache = (
        {"distill.cache": locate(str(job.distill.cache)).absolute() / name} if job.distill and job.distill.top_k else {}
    )
    needs, looks = worker_needs(job.cluster), []
    try:
        for mark in (output | cache).values():
            mark.write_atomically(b"")
        for node in ray.nodes():
            if node["Alive"] and "CPU" in node["Resources"]:
                files = data | (models | output if room(node["Resources"], needs) else {}) | cache
                here: Any = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                looks.append(ray.remote(num_cpus=0, scheduling_strategy=here)(_fault).remote(files))
        for look in looks:
            # The loss of a node is no fault of the job's.
            with suppress(ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
                if fault := ray.get(look):
                    raise InputError(fault)
    finally:
        for mark in (output | cache).values():
            mark.unlink(missing_ok=True)


def this_node() -> str:
    return f"the node {ray.util.get_node_ip_address()} ({socket.gethostname()})"


def _fault(files: Mapping[str, Location]) -> str | None:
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
