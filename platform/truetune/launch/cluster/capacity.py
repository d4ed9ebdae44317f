"""Chooses the number of workers, and checks that the Ray cluster has room for them, or waits until it does."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from truetune.errors import InputError, private_part
from truetune.job.schema import Cluster
from truetune.launch import on_existing_cluster
from truetune.session.display import Display
from truetune.threads import cores

Resources = dict[str, float]

POLL_EVERY_S = 2.0
REMIND_EVERY_S = 300


def worker_needs(cluster: Cluster) -> Resources:
    """Returns the Ray resources of one worker. If left out, `gpus_per_worker` is 1 when the cluster has a GPU."""
    gpus = "GPU" in ray.cluster_resources() if cluster.gpus_per_worker is None else cluster.gpus_per_worker
    return {"CPU": cluster.cpus_per_worker} | ({"GPU": 1} if gpus else {})


def room(node: Resources, needs: Resources) -> int:
    """Returns how many workers fit on a node."""
    return min(int(node.get(name, 0) // amount) for name, amount in needs.items())


def size_workers(cluster: Cluster, packs_per_step: int, warn: Callable[[str], None], runs: int = 1) -> Cluster:
    """Returns `cluster` with `workers` and `gpus_per_worker` filled in.

    By default there is a worker for each GPU, or else as many CPU workers as can be kept busy. `runs` is the number of
    sweep trials that divide the cluster between them. A sharded run takes all of it, since it may need the memory.
    """
    needs = worker_needs(cluster)
    most = useful_workers(cluster) // (1 if cluster.shard else runs)
    workers = cluster.workers or cluster.usual_workers(most, "GPU" in needs, packs_per_step)
    if "GPU" in needs and not cluster.workers and most > packs_per_step:
        warn(
            f"A step has {packs_per_step} packs, so only that many of the {most} GPUs will compute. "
            f"Raise train.batch_size, or set train.packs_per_step to {most}."
        )
    return cluster.model_copy(update={"workers": workers, "gpus_per_worker": int("GPU" in needs)})


def useful_workers(cluster: Cluster) -> int:
    """Returns how many of the job's workers can compute at once.

    For a private Ray on CPUs it goes by the machine's cores, since that Ray may claim more CPUs than there are.
    """
    needs = worker_needs(cluster)
    return _room_in_cluster(needs) if on_existing_cluster() or "GPU" in needs else cores() // cluster.cpus_per_worker


def wait_for_room(cluster: Cluster, display: Display) -> None:
    """Waits until the job's minimum number of workers could start. Raises InputError if they never could."""
    needs = worker_needs(cluster)
    workers = cluster.fewest_workers
    if _room_in_cluster(needs) < workers and not (cluster.wait_for_nodes or _has_node_types()):
        raise _too_small(needs, workers, "")
    if not on_existing_cluster():
        return
    # Asking for the room is what makes an autoscaler add nodes, or say that it can't.
    request = placement_group([needs] * workers)
    started = time.monotonic()
    reminders = 0
    try:
        while not request.wait(POLL_EVERY_S):
            lacking = _room_in_cluster(needs) < workers
            if lacking and not cluster.wait_for_nodes and _autoscaler_refuses(request.id.hex()):
                raise _too_small(needs, workers, ", and no autoscaler can add enough")
            waited = time.monotonic() - started
            if waited >= reminders * REMIND_EVERY_S:
                what = "the cluster to add nodes" if lacking else "other work to free the cluster"
                since = f" ({waited / 60:.0f} min so far)" if reminders else ""
                display.say(f"Waiting for {what}{since}: {_shortage(needs, workers)}. `ray status` shows more.")
                reminders += 1
    finally:
        remove_placement_group(request)


def _room_in_cluster(needs: Resources) -> int:
    return sum(room(node["Resources"], needs) for node in ray.nodes() if node["Alive"])


def _shortage(needs: Resources, workers: int) -> str:
    """Returns a phrase that compares what the job needs with what the cluster has."""

    def amounts(resources: Resources, times: int = 1) -> str:
        counts = {name: int(resources.get(name, 0) * times) for name in needs}
        return " and ".join(f"{count} {name}" if count == 1 else f"{count} {name}s" for name, count in counts.items())

    return (
        f"the job needs {amounts(needs, workers)}, as {workers} of {amounts(needs)} on one node, and the cluster "
        f"has {amounts(ray.cluster_resources())}, with room for {_room_in_cluster(needs)} such workers"
    )


def _too_small(needs: Resources, workers: int, verdict: str) -> InputError:
    keys = " or ".join(["cluster.workers", *(f"cluster.{name.lower()}s_per_worker" for name in needs)])
    more = " If nodes are on their way, set cluster.wait_for_nodes=true." if on_existing_cluster() else ""
    return InputError(f"cluster: {_shortage(needs, workers)}{verdict}. Lower {keys}.{more}")


def _has_node_types() -> bool:
    """Returns whether the cluster's nodes have types, which is a sign that it may be able to autoscale.

    Nodes from KubeRay and from Ray's cluster launcher have types. Those from `ray start` don't.
    """
    return any(node.ray_node_type_name for node in _cluster_status().cluster_resource_state.node_states)


def _autoscaler_refuses(request_id: str) -> bool:
    """Returns whether the autoscaler has said that it can never satisfy this placement group."""
    refused = _cluster_status().autoscaling_state.infeasible_gang_resource_requests
    return any(request_id in each.details for each in refused)


def _cluster_status() -> Any:
    """Returns the raw reply that `ray status` reads. Its public form leaves out the autoscaler's refusals."""
    client = private_part("ray._raylet:GcsClient")(ray.get_runtime_context().gcs_address)
    private_part("ray._raylet:InnerGcsClient.get_cluster_status")  # to which the client hands the call
    reply = client.get_cluster_status()
    return private_part("ray.core.generated.autoscaler_pb2:GetClusterStatusReply").FromString(reply)
