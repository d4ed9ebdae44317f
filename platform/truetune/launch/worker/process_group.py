"""The workers' torch.distributed group, listening on the node's Ray address alone.

Ray Train's own set-up has torch's store listen on every interface, even on a loopback-only Ray.
"""

import os
import socket
from datetime import timedelta

import psutil
import ray
import ray.train
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from truetune.distributed.group import Group


def join_group(cuda: bool, timeout_minutes: float) -> Group:
    """Starts torch.distributed with the other workers, and returns their group.

    `timeout_minutes` limits this and every later wait for the other workers.
    """
    timeout = timedelta(minutes=timeout_minutes)
    context = ray.train.get_context()
    rank = context.get_world_rank()
    workers = context.get_world_size()
    host = ray.util.get_node_ip_address()
    # By default gloo picks its interface by the host's name, which on many machines resolves to loopback.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    address = descriptor = None
    if rank == 0:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address = listener.getsockname()[:2]
        descriptor = listener.detach()
    host, port = broadcast_from_rank_zero(address)
    store = dist.TCPStore(host, port, workers, rank == 0, timeout, master_listen_fd=descriptor)
    backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=workers, timeout=timeout)
    return Group.world()
