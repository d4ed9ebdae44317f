"""Where the time of one worker's step goes, on a work of works.py, in a Session on one thread.

python -m benchmarks.step_profile [--precision bf16] [--model FOLDER] [WORK ...]

The worker gets half of each step's rows, as one pack. The first step warms up, and isn't timed.
"""

import argparse
import resource
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from benchmarks.tables import row, table
from benchmarks.timed_runs import CORES, MODEL
from benchmarks.works import WORKS, short_rows
from tests import sessions
from truetune.kernels.compiler import library
from truetune.kernels.prepared import PreparedWeight

TORCH_MATMULS = ((torch.nn.functional, "linear"), (torch.Tensor, "addmm_"), (torch.Tensor, "__matmul__"))


class Stopwatch:
    """Adds up the seconds of the parts of a step. A part that runs inside another counts for the outer one."""

    def __init__(self):
        self.seconds = Counter()
        self.calls = Counter()
        self.base_seconds = 0  # of the products with prepared weights, whichever parts they consist of
        self.base_flops = 0
        self._is_running = False

    def watch(self, trainer):
        """Returns a context in which the trainer's parts and the C functions are timed."""
        patches = ExitStack()
        functions = library().functions
        timed = {name: self._timed(f"C: {name}", function) for name, function in functions.items()}
        for name, function in functions.items():
            timed[name].argtypes = function.argtypes
        patches.enter_context(mock.patch.dict(functions, timed))
        methods = [(trainer.optimizer, "step", "AdamW")]
        for name in ("start_step", "add_gradient", "end_pack", "reduce"):
            methods.append((trainer.reducer, name, "the gradient's sum"))
        methods += [(owner, name, "torch's matmuls") for owner, name in TORCH_MATMULS]
        for owner, name, part in methods:
            patches.enter_context(mock.patch.object(owner, name, self._timed(part, getattr(owner, name))))
        for kind in PreparedWeight.__subclasses__():
            patches.enter_context(mock.patch.object(kind, "times", self._counted(kind.times)))
        return patches

    def _timed(self, part, function):
        def timed(*arguments, **options):
            if self._is_running:
                return function(*arguments, **options)
            self._is_running = True
            started = time.perf_counter()
            result = function(*arguments, **options)
            self.seconds[part] += time.perf_counter() - started
            self.calls[part] += 1
            self._is_running = False
            return result

        return timed

    def _counted(self, times):
        def counted(prepared, x, *arguments, **options):
            started = time.perf_counter()
            result = times(prepared, x, *arguments, **options)
            self.base_seconds += time.perf_counter() - started
            self.base_flops += 2 * len(x) * prepared.weight.numel()
            return result

        return counted


def one_workers_share(work):
    """Returns the work with the first worker's rows of each step.

    One more step follows, which is never taken, because the last step of a job also validates.
    """
    rows = work.in_order()
    share = work.batch // CORES
    own = [each for step in range(work.steps) for each in rows[step * work.batch :][:share]]
    spare = short_rows()[-2 - share : -2]
    return replace(work, rows=lambda: own + spare, batch=share, steps=work.steps + 1, packs=1, longest_first=False)


def profile(work, model, folder):
    job = one_workers_share(work).write_job(folder, model)
    stopwatch = Stopwatch()
    steps = work.steps - 1
    with sessions.OPEN, sessions.fresh(job, "cluster.workers=1") as session:
        sessions.train(session, 1)
        with stopwatch.watch(session.trainer):
            before = resource.getrusage(resource.RUSAGE_SELF)
            started = time.perf_counter()
            tokens = sum(step["tokens"] for step in sessions.train(session, steps))
            total = time.perf_counter() - started
            after = resource.getrusage(resource.RUSAGE_SELF)

    print("\n{}, in {precision} with the {matmul} matmul, on {name}".format(work.title, **session.environment))
    table("part", "ms a step", "share", "calls a step")
    for part, seconds in [*stopwatch.seconds.most_common(), ("the rest", total - stopwatch.seconds.total())]:
        row(part, f"{1000 * seconds / steps:.1f}", f"{seconds / total:.1%}", stopwatch.calls[part] // steps or "")
    print(f"\nA step takes {total / steps:.2f} s, which is {tokens / total:.0f} tokens/s on this one core.")
    print(
        f"The base's and the head's matmuls take {stopwatch.base_seconds / total:.0%}, at "
        f"{stopwatch.base_flops / stopwatch.base_seconds / 1e9:.0f} GFLOP/s. That time includes adding LoRA's share, "
        "and leaves out the gradients of trained weights."
    )
    faults = after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt
    system = after.ru_stime - before.ru_stime
    away = total - system - (after.ru_utime - before.ru_utime)
    print(f"Page faults: {faults // steps:,} a step. The system takes {system / total:.1%} of the time.")
    print(f"For {max(0, away) / total:.1%} of the time the process was waiting, as it does for a busy core.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=["gsm8k"], help=", ".join(WORKS))
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="in place of the work's own")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    for name in options.works:
        with tempfile.TemporaryDirectory() as scratch:
            work = replace(WORKS[name], precision=options.precision or WORKS[name].precision)
            profile(work, options.model, Path(scratch))


if __name__ == "__main__":
    main()
