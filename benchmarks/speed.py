"""`truetune train` on two workers beside TRL at its best, in alternating runs on two cores.

python -m benchmarks.speed [--rounds 3] [--no-peer] [--no-compile] [--trl="--micro-batch=2"] [WORK ...]

The works are those of works.py, and `start`. TRL tries each of its settings in the first round, and only the fastest
after that. The command fails if the median of the rounds misses a target.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks import roof
from benchmarks.tables import table
from benchmarks.timed_runs import CORES, Result, alternate, run, run_truetune
from benchmarks.works import WORKS
from tests import tiny
from truetune.kernels.table import has_bf16, processor

OURS = "Truetune"
MOST_OVERHEAD = 0.05


def trl_runner(settings, peer="trl_peer"):
    def run_trl(job, scratch):
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={CORES}", "--master-addr=127.0.0.1"]
        script = ["-m", f"benchmarks.{peer}", job, scratch / "trl.json", *settings.split()]
        run(torchrun + script, THP_MEM_ALLOC_ENABLE="1", OMP_NUM_THREADS="1")
        return Result(**json.loads((scratch / "trl.json").read_text()))

    return run_trl


class Measurements:
    """The runs of some works, with those of the works that they are compared with."""

    def __init__(self, names, folder, settings_of):
        """`settings_of` returns the settings of TRL to try on a work."""
        self.names = names
        baselines = {WORKS[name].baseline for name in names}
        self.ours = {name: [] for name in WORKS if name in names or name in baselines}
        peers = {WORKS[name].trl_work or name for name in names}
        # By work, and then by settings.
        self.trl = {name: {each: [] for each in settings_of(WORKS[name])} for name in peers}
        self.roofs = defaultdict(list)  # by precision
        self.jobs = {}
        for name in WORKS:
            if name in self.ours or name in self.trl:
                (folder / name).mkdir()
                self.jobs[name] = WORKS[name].write_job(folder / name)

    def take_round(self):
        """Runs each work once on each side, so that a slow spell of the machine touches them all alike."""
        for name, job in self.jobs.items():
            print(f"{WORKS[name].title}:", file=sys.stderr)
            if name in self.ours:
                self.ours[name] += alternate({OURS: run_truetune}, job, 1)[OURS]
            tried = self.trl.get(name, {})
            settings = [self.trl_best(name)] if any(tried.values()) else tried
            for each, results in alternate({each: trl_runner(each) for each in settings}, job, 1).items():
                tried[each] += results
                if name in self.ours:
                    require_comparable(WORKS[name], self.ours[name][0], results[0])
        for precision in {WORKS[name].precision for name in self.names}:
            self.roofs[precision].append(roof.best_rate(precision))

    def trl_best(self, name):
        return max(self.trl[name], key=lambda settings: self.trl[name][settings][0].tokens_per_sec)

    def report(self):
        """Prints the speeds and the targets, and returns the targets that were missed."""
        for precision, found in self.roofs.items():
            rate, kernel = max(found)
            print(f"The roof in {precision} is {rate / CORES / 1e9:.0f} GFLOP/s a core, by the {kernel} matmul.")
        table("work", "ours, tokens/s", "TRL's", "Ray etc.", "MiB, ours", "TRL's", "TRL's best", "TRL also tried")
        for name in self.ours:
            self._print_speeds(name)
        table("work", "measure", "median (range)", "target", "")
        missed = []
        for name in self.names:
            for measure, values, least in self._ratios(name):
                is_met = least is None or statistics.median(values) >= least
                print_row(WORKS[name].title, measure, spread(values, 3), least or "", "" if is_met else "missed")
                if not is_met:
                    missed.append(f"{WORKS[name].title}, {measure}")
        return missed

    def _trl_runs(self, name):
        name = WORKS[name].trl_work or name
        return self.trl[name][self.trl_best(name)] if self.trl.get(name) else []

    def _print_speeds(self, name):
        ours = self.ours[name]
        speed = peak = best = others = ""
        if theirs := self._trl_runs(name):
            peer = WORKS[name].trl_work or name
            speed = spread(speeds(theirs))
            peak = max(result.peak_mb for result in theirs)
            best = self.trl_best(peer)
            others = "; ".join(
                f"{each}: {runs[0].tokens_per_sec:.0f}" for each, runs in self.trl[peer].items() if each != best
            )
        background = f"{statistics.median(result.background for result in ours):.1%}"
        our_peak = max(result.peak_mb for result in ours)
        print_row(WORKS[name].title, spread(speeds(ours)), speed, background, our_peak, peak, best, others)

    def _ratios(self, name):
        """Yields each measure of a work: its name, its value in each round, and its target if it has one."""
        work, ours = WORKS[name], self.ours[name]

        def times(others):
            return [one / other for one, other in zip(speeds(ours), speeds(others), strict=True)]

        if work.of_roof or work.times_trl:
            at_roof = max(self.roofs[work.precision])[0] / roof.flops_per_token(self.jobs[name])
            yield "share of the roof", [speed / at_roof for speed in speeds(ours)], work.of_roof
        if theirs := self._trl_runs(name):
            yield "times TRL", times(theirs), work.times_trl
        if work.baseline:
            yield f"times ours on {WORKS[work.baseline].title}", times(self.ours[work.baseline]), work.times_baseline
        yield "the workers' computing, of the cores", [1 - result.overhead for result in ours], 1 - MOST_OVERHEAD


def speeds(results):
    return [result.tokens_per_sec for result in results]


def require_comparable(work, ours, theirs):
    """Exits unless both trainers saw the same tokens and had the same losses."""
    # LoRA starts from other random numbers in TRL, so only the first loss has to agree closely.
    first, *others = (abs(one / other - 1) for one, other in zip(ours.losses, theirs.losses, strict=True))
    if (
        ours.tokens != theirs.tokens
        or first > (0.02 if work.precision == "bf16" else 1e-4)
        or max(others) > (0.05 if work.lora else 1e-3)
    ):
        sys.exit(f"Not comparable: TRL saw other tokens, or had the losses {theirs.losses} for {ours.losses}.")


def start_up(folder, rounds):
    job = tiny.write_job(folder, tiny.save_model(folder / "model"), tiny.rows(24), tiny.rows(4, "v"), lora={})

    def to_first_step():
        shutil.rmtree(folder / "run", ignore_errors=True)
        started = time.time()
        return run_truetune(job, folder).ends[0] - started

    def to_bare_step():
        # With that file in its HOME and that variable, Ray keeps to loopback and asks no cloud where it is.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": str(folder), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        started = time.time()
        run(["-m", "benchmarks.bare_trainer", folder / "model", folder], **private, GLOO_SOCKET_IFNAME="lo")
        return float((folder / "stepped").read_text()) - started

    def to_exit(*arguments):
        started = time.time()
        subprocess.run([sys.executable, "-m", "truetune", *arguments], capture_output=True)
        return time.time() - started

    to_first_step()  # warms the caches
    missed = []
    print("\n| from the command to | seconds | target |\n| --- | --- | --- |")
    bare = [to_bare_step() for _ in range(rounds)]
    print_row("a bare TorchTrainer's first step", spread(bare, 1), "")
    for name, measure, target in [
        ("the end of the first step", to_first_step, round(max(10, 1.2 * statistics.median(bare)), 1)),
        ("the end of `--help`", lambda: to_exit("--help"), 1),
        ("the end of `--version`", lambda: to_exit("--version"), 1),
        ("the end of `logs`", lambda: to_exit("logs", folder / "run"), 1),
        ("the refusal of a mistyped key", lambda: to_exit("train", job, "train.epoch=2"), 1),
    ]:
        seconds = [measure() for _ in range(rounds)]
        print_row(name, spread(seconds, 1), target)
        if statistics.median(seconds) > target:
            missed.append(name)
    return missed


def spread(values, digits=0):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def add_common_options(parser):
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="run only our side, and judge no target that needs more")


def trl_settings(work, options):
    """Returns the settings of TRL to try on a work."""
    if options.no_peer or not work.trl_settings:
        return []
    return options.trl or [each for each in work.trl_settings if not (options.no_compile and "--compile" in each)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=[*WORKS, "start"], help=", ".join([*WORKS, "start"]))
    add_common_options(parser)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--trl", action="append", help="arguments of trl_peer.py to try in place of a work's own")
    options = parser.parse_args()
    if unknown := set(options.works) - {*WORKS, "start"}:
        parser.error(f"no such work: {', '.join(sorted(unknown))}")
    names = [name for name in WORKS if name in options.works]
    if "bf16" in names and not has_bf16():
        print(f"{WORKS['bf16'].title} is left out: this processor has no bf16.")
        names.remove("bf16")
    print(f"{CORES} cores of {processor()}. Rounds: {options.rounds}.")
    missed = []
    if names:
        with tempfile.TemporaryDirectory() as scratch:
            measurements = Measurements(names, Path(scratch), lambda work: trl_settings(work, options))
            for _ in range(options.rounds):
                measurements.take_round()
            missed += measurements.report()
    if "start" in options.works:
        with tempfile.TemporaryDirectory() as scratch:
            missed += start_up(Path(scratch), options.rounds)
    if missed:
        sys.exit(f"Missed the target: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
