"""Ray's start-up, Ray Data and Ray Train."""

import os


def on_existing_cluster() -> bool:
    """`ray job submit` sets RAY_ADDRESS too."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


# Ray reads these when it is first imported, which only modules of this package do.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a late call would start a Ray that nobody set up
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
if not on_existing_cluster():
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this means loopback only
