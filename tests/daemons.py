"""Servers that a test starts, and that end with it."""

import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.commands import wait_for
from tests.processes import kill


@contextmanager
def daemon(command, log, answers, **options):
    """Yields the process once `answers()` is true. Afterwards it and all of its descendants are killed."""
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=log.parent, start_new_session=True, **options)

    def ready():
        with suppress(OSError):
            return process.poll() is not None or answers()

    try:
        wait_for(ready, log.stem)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        end(process)


def end(process):
    if process.poll() is None:
        root = psutil.Process(process.pid)
        kill([root, *root.children(recursive=True)])
    process.wait()
