"""The processor time that a run spends beside its workers' own threads: Ray, the command, logging and MLflow."""

import math
import os
import threading
import time
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def background_time(run):
    """Yields a function that gives it as a share of the cores, from the end of the first step to that of the last."""
    readings, ended = {}, threading.Event()

    def watch():
        while not ended.wait(0.2):
            steps = sum(log.read_bytes().count(b'"training_step"') for log in run.glob("logs/*/worker-0.jsonl"))
            if steps and steps not in readings:
                readings[steps] = time.time(), _seconds()

    def share():
        if len(readings) < 2:
            return math.nan
        (start, before), *_, (end, after) = readings.values()
        spent = sum(seconds - before.get(pid, 0) for pid, seconds in after.items())
        return spent / (end - start) / len(os.sched_getaffinity(0))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield share
    finally:
        ended.set()
        thread.join()


def _seconds():
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found[process.pid] = _beside_the_loop(process)
    return found


def _beside_the_loop(process):
    seconds = sum(process.cpu_times()[:2])
    if not "".join(process.cmdline()).startswith("ray::RayTrainWorker"):
        return seconds
    # The loop's thread, and gloo's, which add up the gradient.
    threads = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
    gloo = [spent for thread, spent in threads.items() if "gloo" in psutil.Process(thread).name()]
    return seconds - max(threads.values()) - sum(gloo)
