"""Runs the CUDA tests and the GPU benchmark within ten minutes, and writes what they print to a report.

python -m tests.cuda.report [--output gpu-report.md] [the benchmark's options]
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from importlib.metadata import distributions
from pathlib import Path

import torch

from truetune import __version__

SECONDS, SECONDS_FOR_TESTS = 570, 300
PACKAGES = ("torch", "transformers", "peft", "triton", "liger-kernel")


def describe_machine():
    facts = {"Truetune": __version__, "Python": platform.python_version(), "CUDA": torch.version.cuda}
    facts |= {name: next((each.version for each in distributions(name=name)), None) for name in PACKAGES}
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    facts["GPUs"] = "; ".join(f"{x.name}, sm_{x.major}{x.minor}, {x.total_memory / 2**30:.0f} GiB" for x in gpus)
    return "".join(f"- {name}: {value or 'none'}\n" for name, value in facts.items())


def run(arguments, seconds, write):
    """Returns a Python command's verdict. What it has printed is kept even if it hangs."""
    command = [sys.executable, "-u", "-m", *arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, errors="replace", process_group=0, **streams) as process:
        timer = threading.Timer(seconds, os.killpg, (process.pid, signal.SIGKILL))
        timer.start()
        try:
            for line in process.stdout:
                write(line)
        except BaseException:  # Ctrl-C doesn't reach its group
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            timer.cancel()
    return {0: "passed", -signal.SIGKILL: "ran out of time, or was killed"}.get(process.returncode, "failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    options, for_benchmark = parser.parse_known_args()
    if not (torch.cuda.is_available() or "--cpu" in for_benchmark):
        sys.exit("torch finds no CUDA GPU. To try this command itself, add: --cpu --shapes tiny")
    started = time.monotonic()
    with options.output.open("w", buffering=1) as report:

        def write(text):
            print(text, end="", flush=True)
            report.write(text)

        write(f"# Truetune on a GPU\n\n{describe_machine()}\n## Tests\n\n```\n")
        pytest = ["pytest", "--confcutdir=tests/cuda", "-q", "-rfEs", "--tb=short", "--disable-warnings", "tests/cuda"]
        tests = run(pytest, SECONDS_FOR_TESTS, write)
        write("```\n\n## Benchmark\n\n")
        benchmark = run(["benchmarks.gpu_speed", *for_benchmark], started + SECONDS - time.monotonic(), write)
        write(f"\nThe tests {tests}, and the benchmark {benchmark}. It all took {time.monotonic() - started:.0f} s.\n")
    print(f"The report is {options.output}.")
    sys.exit((tests, benchmark) != ("passed", "passed"))


if __name__ == "__main__":
    main()
