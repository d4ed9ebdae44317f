"""Starts a private Ray's worker processes as forks of one that has done the imports.

A run needs a dozen, for Ray Data's and Ray Train's own actors, and each would import for seconds. Ray is handed a
stand-in for Python, which passes a worker's command to the server here and runs most others as they are.
The stand-in runs this file by its path, so it imports only the standard library at the top.
"""

import marshal
import os
import signal
import socket
import sys

PR_SET_PDEATHSIG = 1
# A private Ray has no use for the autoscaler's monitor, or for the copying of logs to a driver.
STAND_IN = """#!/bin/sh
case "$1" in */workers/setup_worker.py|*/workers/default_worker.py) exec {python} -I -S {file} {address} "$@";; esac
case "$1 $2" in "-u "*/monitor.py|"-u "*/log_monitor.py) exit;; esac
exec {python} "$@"
"""


def serve(listener: socket.socket, stand_in: str) -> None:
    """Imports the workers' modules, then forks for each request. Returns only in a fork, after its command has run."""
    import ctypes
    import gc
    import json
    import runpy
    from contextlib import suppress

    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.disable()
    import transformers.models.auto.tokenization_auto  # noqa: F401

    import truetune.launch.fit
    import truetune.launch.worker.main  # noqa: F401

    gc.freeze()  # or a collection would copy every page
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        with suppress(OSError):  # the stand-in then runs its command itself
            if not os.fork():
                break
        connection.close()

    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setpgid(0, 0)  # Ray ends a worker's whole group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    listener.close()
    _, streams, *_ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as request:
        sys.argv, environment, directory = marshal.load(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))  # as a new Python would
    os.chdir(directory)
    connection.sendall(b"!")
    os.set_inheritable(connection.detach(), True)  # the stand-in lives until this closes
    # A worker's set-up ends by running Python again: its own, or the one in its runtime environment's JSON.
    sys.argv = [argument.replace(json.dumps(sys.executable), json.dumps(stand_in)) for argument in sys.argv]
    sys.executable = stand_in
    runpy.run_path(sys.argv[0], run_name="__main__")


def _run_stand_in(address: str, command: list[str]) -> None:
    """Asks the server to run a worker's command in a fork, and waits for that to end."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address)
            socket.send_fds(connection, [b"?"], [0, 1, 2])
            connection.sendall(marshal.dumps((command, dict(os.environ), os.getcwd())))  # noqa: PTH109
            started = connection.recv(1)
        except OSError:
            started = b""
        if not started:  # the server is gone, which only costs time
            os.execv(sys.executable, [sys.executable, *command])
        connection.recv(1)


if __name__ == "__main__" and __spec__ is None:
    _run_stand_in(sys.argv[1], sys.argv[2:])
elif __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
