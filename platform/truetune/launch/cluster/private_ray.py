"""Starts a private Ray cluster for one command, on loopback. The cluster ends when the command does, even by a kill.

A separate process, the keeper, starts Ray in a new session, so that a signal to the command's process group leaves
the workers alive to save a checkpoint. The keeper shuts Ray down once its stdin, a pipe from the command, closes.
"""

import logging
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from truetune.errors import TruetuneError
from truetune.launch import WORKER_ENVIRONMENT
from truetune.launch.cluster import forker

# The fork server imports these once, so that each of Ray's processes starts with them loaded.
PRELOADED = ("transformers.models.auto.tokenization_auto", "truetune.launch.fit", "truetune.launch.worker.main")
# How long Ray keeps a process that has no task. Even an idle one wakes 100 times a second, so it is soon ended if a
# fork can replace it. Without the fork server, a data task would wait seconds for a new process.
IDLE_MS_WITH_FORKS = 10_000
IDLE_MS_WITHOUT_FORKS = 24 * 3600 * 1000
SYSTEM_CONFIG = {
    # Each run has several helpers, and past four times this many processes Ray prints warnings.
    "worker_maximum_startup_concurrency": 256,
    # Only a dashboard reads these, and they take the workers' cores.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "debug_dump_period_milliseconds": 0,
    "io_context_monitor_probe_interval_ms": 20_000,
    # Only an autoscaler reads these.
    "gcs_pull_resource_loads_period_milliseconds": 60_000,
    "report_worker_backlog_interval_ms": 60_000,
    # Housekeeping that nothing waits for, which Ray would do 5 or 10 times a second.
    "kill_idle_workers_interval_ms": 2000,
    "local_fs_monitor_interval_ms": 2000,
    "raylet_check_gc_period_milliseconds": 2000,
}
# Even with the dashboard off, Ray runs two processes that gather statistics and events for it.
DASHBOARD_INTERVALS = {
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "METRICS_RECORD_INTERVAL_S": "3600",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "3600",
}


@contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[Callable[[], dict[str, str]]]:
    """Starts Ray in the background, and shuts it down after the block.

    Yields a function that waits until Ray is up, and returns the environment variables with which to join it.
    """
    # Not under TMPDIR: Ray puts sockets here, and their paths have to be short.
    home = Path(tempfile.mkdtemp(prefix="truetune-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    # Unless it finds this file in HOME, a Ray head asks cloud metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    join_environment = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    }
    _link_settings(home)
    defaults = {  # Ray gets another HOME, so the first three keep caches in their usual places, even new ones
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "TRITON_HOME": str(Path.home()),
        "CUDA_CACHE_PATH": str(Path.home() / ".nv" / "ComputeCache"),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with (
        (home / "keeper.log").open("a+") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(home), str(cpus), str(gpus)],
            env=defaults | DASHBOARD_INTERVALS | dict(os.environ) | join_environment | {"HOME": str(home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as keeper,
    ):

        def wait() -> dict[str, str]:
            assert keeper.stdout
            if not (address := keeper.stdout.readline().strip()):
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise TruetuneError(f"The local Ray didn't start ({cause}). Check the room in {home.parent}.")
            return join_environment | {"RAY_ADDRESS": address}

        assert keeper.stdin
        try:
            yield wait
        finally:
            keeper.stdin.close()
            keeper.wait()


def _link_settings(home: Path) -> None:
    """Links the hidden entries of the user's HOME into Ray's, so that workers find every library's credentials.

    Ray's own folder is left out, since this cluster has a token of its own.
    """
    for entry in Path.home().glob(".*"):
        if entry.name != ".ray":
            (home / entry.name).symlink_to(entry)


def _run_keeper(home: str, cpus: int, gpus: int) -> None:
    """Starts Ray, prints its address, and shuts it down once stdin closes."""
    # Only the address goes to the real stdout. Whatever Ray prints goes to stderr, which is the keeper's log.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # CUDA and macOS's frameworks don't survive a fork.
    server = _start_fork_server(Path(home)) if sys.platform == "linux" and not gpus else None
    idle_ms = IDLE_MS_WITH_FORKS if server else IDLE_MS_WITHOUT_FORKS
    import ray

    try:
        context = ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=home,
            _system_config=SYSTEM_CONFIG | {"idle_worker_killing_time_threshold_ms": idle_ms},
        )
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(context["gcs_address"], file=answer, flush=True)  # type: ignore[index]
        sys.stdin.read()
    finally:
        ray.shutdown(wait_for_processes=True)
        if server:
            server.kill()
            server.wait()
        shutil.rmtree(home, ignore_errors=True)


def _start_fork_server(home: Path) -> "subprocess.Popen[bytes] | None":
    """Starts the server in `forker.py`, and points `sys.executable` at its stand-in script, which Ray will then run.

    Returns None if the script can't be executed. Ray then starts its processes in the usual way.
    """
    address = str(home / "forker")
    stand_in = home / "python"
    names = {"python": sys.executable, "file": forker.__file__, "address": address}
    stand_in.write_text(forker.STAND_IN.format(**{name: shlex.quote(value) for name, value in names.items()}))
    stand_in.chmod(0o700)
    if not os.access(stand_in, os.X_OK):  # mounted with noexec
        return None
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", forker.__name__, str(listener.fileno()), str(stand_in), *PRELOADED],
            env={"OMP_NUM_THREADS": "1"} | dict(os.environ) | WORKER_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    sys.executable = str(stand_in)
    return server


if __name__ == "__main__":
    _run_keeper(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
