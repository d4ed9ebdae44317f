"""Times the judging of 200 rows by `truetune eval`, against a server that takes half a second for each.

python -m benchmarks.judge_speed
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests import tiny
from tests.commands import truetune
from tests.judge_server import judge_server, verdict


def measure(folder, rows, seconds):
    """Returns the time from the first request to the last reply, and the number of requests."""
    times = []

    def reply(request):
        times.append(time.monotonic())
        time.sleep(seconds)
        times.append(time.monotonic())
        return verdict(1)

    model, manifest = tiny.save_model(folder / "model"), tiny.write_manifest(folder / "rows.jsonl", tiny.rows(rows))
    with judge_server(reply) as server:
        judge = ["--metric", "judge", "--judge-url", server.url, "--judge-model", "m", "--rubric", "It is right."]
        truetune("eval", model, "--data", manifest["path"], "--output", folder / "out.jsonl", *judge)
    return max(times) - min(times), len(server.requests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for _ in range(options.rounds):
        with TemporaryDirectory() as folder:
            span, requests = measure(Path(folder), options.rows, options.seconds)
        print(f"{options.rows} rows, {requests} requests: {span:.1f} s of judging")
