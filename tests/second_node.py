"""A one-CPU node of the cluster in RAY_ADDRESS. It prints a line once it is up.

A line on its stdin gives notice that it will be preempted.
`ray start` won't add a node to a cluster that keeps to loopback.
"""

import os
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.scripts.scripts import drain_node

if __name__ == "__main__":
    address = os.environ["RAY_ADDRESS"]
    node = Node(RayParams(gcs_address=address, node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0))
    print("up", flush=True)
    sys.stdin.readline()
    notice = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test", "--deadline-remaining-seconds=60"]
    drain_node([f"--address={address}", f"--node-id={node.node_id}", *notice], standalone_mode=False)
    sys.stdin.read()
