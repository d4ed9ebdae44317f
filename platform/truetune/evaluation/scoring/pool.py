"""The processes that scorers run in. One that passes its time limit is killed, with whatever it started."""

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, TypeVar

import psutil

from truetune.errors import TruetuneError

T = TypeVar("T")
LEAST_SETUP_S = 300  # for a scorer's imports, which may load a model
USUALLY_SLOW_S, NOW_SLOW_S = 0.02, 0.25  # a call that takes this long is worth another process
STDERR = 2


class NoResult(Exception):
    """A call ran out of time, or its process ended. The text says which, and follows the scorer's name."""


class TimedOut(NoResult):
    """A call ran out of time."""


class _Killed(NoResult):
    pass


class Pool:
    """Starts one process, and more while calls are slow and there is memory for them. Threads may share it."""

    def __init__(self, grows: bool = True) -> None:
        self._grows = grows
        self.single: Pool = Pool(grows=False) if grows else self  # one process, which is closed with this pool's
        self._changed = threading.Condition()
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._durations = deque([0.0], maxlen=5)
        self._closings = 0

    def __reduce__(self) -> tuple[type["Pool"], tuple[()]]:
        return Pool, ()  # on another node it starts processes of its own

    def call(self, work: Callable[[], T], seconds: float, setup: Callable[[], object] | None = None) -> T:
        """Returns what `work` returns in a process that has run `setup`. Both are pickled, and `setup` is hashable."""
        closings = self._closings
        try:
            return self._call(work, seconds, setup)
        except _Killed:  # from outside, as when memory runs out, unless the pool was closed
            if self._closings != closings:
                raise
            return self._call(work, seconds, setup)

    def _call(self, work: Callable[[], T], seconds: float, setup: Callable[[], object] | None) -> T:
        process = self._take()
        try:
            if setup not in process.set_up:
                process.run(setup or int, max(seconds, LEAST_SETUP_S))
                process.set_up.add(setup)
            process.working_since = time.monotonic()
            result = process.run(work, seconds)
            self._durations.append(time.monotonic() - process.working_since)
        except BaseException:
            process.end()
            raise
        finally:
            process.working_since = None
            with self._changed:
                self._busy.discard(process)
                self._idle += [process] if process.end.alive else []
                self._changed.notify()
        return result

    def close(self) -> None:
        """Ends the processes, and with them every call that is under way or waiting. A later call starts new ones."""
        with self._changed:
            self._closings += 1
            for process in (*self._idle, *self._busy):
                process.end()
            self._idle = []
            self._changed.notify_all()
        if self._grows:
            self.single.close()

    def _take(self) -> "_Process":
        with self._changed:
            closings = self._closings
            while self._closings == closings and not (self._idle or self._wants_another()):
                self._changed.wait(NOW_SLOW_S / 4)
            if self._closings != closings:
                raise NoResult("was interrupted")
            process = self._idle.pop() if self._idle else _Process()
            self._busy.add(process)
            return process

    def _wants_another(self) -> bool:
        if not self._busy:
            return True
        if not self._grows:
            return False
        now, starts = time.monotonic(), [each.working_since for each in self._busy if each.working_since]
        if not starts or (statistics.median(self._durations) < USUALLY_SLOW_S and now - min(starts) < NOW_SLOW_S):
            return False
        # Those that are still starting will grow to the size of the largest too.
        growing = len(self._busy) - len(starts) + 1
        return bool(psutil.virtual_memory().available > 2 * growing * max(each.memory() for each in self._busy))


class _Process:
    def __init__(self) -> None:
        self._requests, theirs = Pipe()
        lifeline, held = os.pipe()
        descriptors = theirs.fileno(), lifeline
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "truetune.evaluation.scoring.child", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=STDERR,  # a command's stdout is for its results
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the command, which may first want this step's scores
        )
        theirs.close()
        os.close(lifeline)
        self.set_up: set[object] = set()
        self.working_since: float | None = None
        self.end = weakref.finalize(self, _end, self._child, held)

    def run(self, call: Callable[[], Any], seconds: float) -> Any:
        try:
            self._requests.send(call)
            if not self._requests.poll(seconds):
                raise TimedOut(f"took over {seconds:g} s")
            outcome = self._requests.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(1)  # for its own status, which our kill would hide
            self.end()
            kind = _Killed if self._child.returncode in (-signal.SIGKILL, -signal.SIGTERM) else NoResult
            raise kind(f"ended its process, with the status {self._child.returncode}") from None
        if isinstance(outcome, TruetuneError):
            raise outcome
        return outcome

    def memory(self) -> int:
        with suppress(psutil.Error):
            return int(psutil.Process(self._child.pid).memory_info().rss)
        return 0


def _end(child: subprocess.Popen[bytes], lifeline: int) -> None:
    os.close(lifeline)  # at which its watcher kills whatever it started
    child.kill()
    child.wait()
