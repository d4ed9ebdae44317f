"""Starts a private Ray's worker processes quickly, as forks of a server that has already done the imports.

A run needs a dozen processes, counting Ray Data's and Ray Train's own actors, and each would spend seconds on imports.
So Ray is given a shell script, the stand-in, as its Python. The stand-in passes a worker's command to the server, and
runs most other commands with the real Python.

This file is both ends: with `-m` it is the server, and by its path it is the stand-in's client. The client runs
without site-packages, so the file imports only the standard library.
"""

import marshal
import os
import signal
import socket
import sys

PR_SET_PDEATHSIG = 1  # the prctl option that signals a process when its parent dies
# A private Ray has no use for the autoscaler's monitor, or for the copying of logs to a driver.
STAND_IN = """#!/bin/sh
case "$1" in */workers/setup_worker.py|*/workers/default_worker.py) exec {python} -I -S {file} {address} "$@";; esac
case "$1 $2" in "-u "*/monitor.py|"-u "*/log_monitor.py) exit;; esac
exec {python} "$@"
"""


def serve(listener: socket.socket, stand_in: str, preloaded: list[str]) -> None:
    """Imports the `preloaded` modules, and then forks for each request that arrives on `listener`.

    The server itself never returns. A fork takes over the client's streams and environment, and runs its command.
    """
    import ctypes
    import gc
    import importlib
    import json
    import runpy
    from contextlib import suppress

    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.disable()
    for module in preloaded:
        importlib.import_module(module)
    gc.freeze()  # or a collection in a fork would copy every shared page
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
    # Ray's set-up script ends by running Python again, named by `sys.executable` or in the JSON of its arguments. Both
    # must name the stand-in, so that the worker itself is a fork too.
    sys.argv = [argument.replace(json.dumps(sys.executable), json.dumps(stand_in)) for argument in sys.argv]
    sys.executable = stand_in
    runpy.run_path(sys.argv[0], run_name="__main__")


def _run_stand_in(address: str, command: list[str]) -> None:
    """The client: asks the server to run a worker's command in a fork, and waits until the fork ends."""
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


if __name__ == "__main__" and __spec__ is None:  # run by its path
    _run_stand_in(sys.argv[1], sys.argv[2:])
elif __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3:])
