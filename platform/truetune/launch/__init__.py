"""Ray's start-up, Ray Data and Ray Train."""

import os

WORKER_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's tensors, which mean fewer page faults
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def on_existing_cluster() -> bool:
    """Returns whether RAY_ADDRESS names a cluster to join, as it does under `ray job submit`."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


# Ray reads these when it is first imported. Only this folder's modules import Ray, so this code always runs first.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a late call would start a Ray that nobody set up
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
if not on_existing_cluster():
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this means loopback only
