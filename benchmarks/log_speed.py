"""Lines a second through `truetune logs`, beside a plain loop, and the time of hostile lines as they grow.

python -m benchmarks.log_speed [--rounds 3]
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.whole_process import measure
from tests.signals.test_lines import PARTS
from truetune import Interpreter

LINES = 300_000
FORMATS = {
    "prose": "iter {n}: loss {loss:.4f}, time 9827.31ms, mfu 13.70%",
    "logfmt with a time": "2024-03-01 10:{minute:02d}:{second:02d},123 - INFO - step={n} loss={loss:.4f} lr=1e-05",
    "Python dicts": "{{'loss': {loss:.4f}, 'grad_norm': 0.41, 'learning_rate': 8e-05, 'epoch': 0.04}}",
    "progress bars": "Steps:  41%|█████▋        | {n}/300000 [17:{second:02d}<22:28,  2.28s/it, loss={loss:.4f}, lr=1]",
}


def plain_seconds(path):
    """The least that a reader which prints events could do: each line into JSON."""
    started = time.perf_counter()
    with path.open() as file:
        for line in file:
            json.dumps({"timestamp": 1.5, "component": "a", "event_type": "b", "data": {"raw_message": line}})
    return time.perf_counter() - started


def slowest(length, draw):
    """Seconds for the worst of 400 lines, each of a few parts repeated to this length."""
    worst = 0
    for _ in range(400):
        unit = draw.choice(["", " "]).join(draw.choices([*PARTS, " ", "a", "1", "."], k=draw.randint(1, 3)))
        line, started = (unit.replace("\n", " ").replace("\r", " ") * length)[:length], time.perf_counter()
        Interpreter().read_line(line, 1)
        worst = max(worst, time.perf_counter() - started)
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, draw, rates = parser.parse_args().rounds, random.Random(0), []
    print(
        "| lines | summary, lines/s | `--json`, lines/s | share of a plain loop's rate | peak MiB |\n"
        + "| --- " * 5
        + "|"
    )
    for name, form in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            lines = (
                form.format(n=n, loss=2 + draw.random(), minute=n // 6000, second=n // 100 % 60) for n in range(LINES)
            )
            (path := Path(folder, "a.log")).write_text("\n".join(lines))
            runs = [[measure("truetune", "logs", path, *flags) for _ in range(rounds)] for flags in ([], ["--json"])]
            plain = LINES / plain_seconds(path)
        rates += (own := [LINES / statistics.median(each.seconds for each in some) for some in runs])
        peak = max(each.peak_mib for some in runs for each in some)
        print(f"| {name} | {own[0]:,.0f} | {own[1]:,.0f} | {own[1] / plain:.2f} | {peak} |", flush=True)
    times = {length: slowest(length, random.Random(1)) for length in (800, 8000, 800_000)}
    print(
        "\nThe slowest new line:", ", ".join(f"{1000 * each:.0f} ms at {n:,} characters" for n, each in times.items())
    )
    if min(rates) < 50_000 or times[8000] > 25 * times[800] or times[800_000] > 250 * times[8000]:
        sys.exit("Missed a target: 50,000 lines a second, in time linear in a line's length.")


if __name__ == "__main__":
    main()
