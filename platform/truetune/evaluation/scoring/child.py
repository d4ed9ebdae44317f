"""The program that a scorer runs in. It calls each function that it is sent on its main thread, and answers."""

import os
import signal
import sys
from multiprocessing.connection import Connection

from truetune.errors import TruetuneError


def serve(requests: Connection) -> None:
    while True:
        try:
            call = requests.recv()
        except (EOFError, ConnectionError):
            return
        try:
            outcome = call()
        except TruetuneError as error:
            outcome = error
        sys.stdout.flush()
        requests.send(outcome)


def end_with_the_parent(lifeline: int, requests: Connection) -> None:
    """Leaves a watcher, which kills this process and its children once the parent has closed `lifeline` or has died.

    It is a process, since a scorer that is stuck in C code lets no thread run.
    """
    if os.fork() == 0:
        requests.close()
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


if __name__ == "__main__":
    descriptor, lifeline = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    end_with_the_parent(lifeline, connection)
    serve(connection)
