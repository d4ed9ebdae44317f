"""How a run uses its cores: for the workers' computing, for Ray, the command, logging and MLflow, or not at all."""

import math
import os
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil


@contextmanager
def background_time(run):
    """Yields a function that returns two shares of the cores, from the end of the first step to that of the last.

    The first is all that isn't the workers' computing, with the waits for data and for the slower pack. The second is
    the part of that in which other threads and processes ran.
    """
    readings, ended = {}, threading.Event()

    def watch():
        while not ended.wait(0.1):
            steps = sum(log.read_bytes().count(b'"training_step"') for log in run.glob("logs/*/worker-0.jsonl"))
            if steps and steps not in readings:
                readings[steps] = time.time(), _seconds()

    def shares():
        if len(readings) < 2:
            return math.nan, math.nan
        (start, before), *_, (end, after) = readings.values()
        spent = sum(np.subtract(seconds, before.get(pid, 0)) for pid, seconds in after.items())
        computing, beside = spent / (end - start) / len(os.sched_getaffinity(0))
        return 1 - computing, beside

    (thread := threading.Thread(target=watch)).start()
    try:
        yield shares
    finally:
        ended.set()
        thread.join()


def _seconds():
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found[process.pid] = _computing_and_other(process)
    return found


def _computing_and_other(process):
    """Returns the seconds that a process has spent on training itself, and those that it has spent on the rest."""
    seconds = sum(process.cpu_times()[:2])
    if not "".join(process.cmdline()).startswith("ray::RayTrainWorker"):
        return 0, seconds
    # The loop's thread, and gloo's, which add up the gradient.
    threads = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
    gloo = [spent for thread, spent in threads.items() if "gloo" in psutil.Process(thread).name()]
    computing = max(threads.values()) + sum(gloo)
    return computing, seconds - computing
