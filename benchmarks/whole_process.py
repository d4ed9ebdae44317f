"""The time and the peak memory of a command."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timed_runs import run

# A child's ru_maxrss would count what its parent held when it forked.
MEASURED = """
import atexit, re, runpy, sys
report, module = sys.argv.pop(1), sys.argv.pop(1)
atexit.register(lambda: open(report, "w").write(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
runpy.run_module(module, run_name="__main__")
"""


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mib: int
    stdout: str


def measure(module, *arguments, **environment):
    """`python -m module`. The peak is of that process, without those that it starts."""
    with tempfile.NamedTemporaryFile() as report:
        started = time.perf_counter()
        stdout = run(["-c", MEASURED, report.name, module, *arguments], **environment)
        return Measured(time.perf_counter() - started, int(Path(report.name).read_text()) // 1024, stdout.decode())
