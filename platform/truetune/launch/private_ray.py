"""A Ray of the command's own, on loopback, which ends when the command does, however that ends.

A keeper process starts it in a session of its own, so that a signal to the command's process group
leaves the workers alive to save. The keeper ends it once its stdin closes.
"""

import logging
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from truetune.errors import TruetuneError


@contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[dict[str, str]]:
    """Yields the environment that joins it."""
    # Not under TMPDIR: Ray puts sockets here, and their paths have to be short.
    home = Path(tempfile.mkdtemp(prefix="truetune-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    # Unless it finds this file in HOME, a Ray head asks cloud metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    joining = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    }
    defaults = {
        "HF_HOME": str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")),
        "PYTHONUSERBASE": site.getuserbase(),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with (
        (home / "keeper.log").open("a+") as log,
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(home), str(cpus), str(gpus)],
            env=defaults | dict(os.environ) | joining | {"HOME": str(home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as keeper,
    ):
        assert keeper.stdin and keeper.stdout
        try:
            if not (address := keeper.stdout.readline().strip()):
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise TruetuneError(f"The local Ray didn't start ({cause}). Check the room in {home.parent}.")
            yield joining | {"RAY_ADDRESS": address}
        finally:
            keeper.stdin.close()
            keeper.wait()


def _keep(home: str, cpus: int, gpus: int) -> None:
    import ray

    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        context = ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=home,
            # Else each validation would start a new process for its data task, which takes seconds.
            _system_config={"idle_worker_killing_time_threshold_ms": 24 * 3600 * 1000},
        )
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(context["gcs_address"], file=answer, flush=True)  # type: ignore[index]
        sys.stdin.read()
    finally:
        ray.shutdown(wait_for_processes=True)
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    _keep(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
