"""Keeps a run that the installed release stopped midway, with its inputs, under releases/.

python -m tests.compatibility.make_fixture [--sharded]
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from tests import tiny
from tests.commands import truetune
from tests.processes import Training
from truetune import __version__

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
JOB = """name: kept
output: run
model: {name: base}
data: {train: train.jsonl, val: val.jsonl}
train: {batch_size: 4, epochs: 10, learning_rate: 0.01, checkpoint_every: 1}
"""
DISTILLED = """lora: {r: 2, dropout: 0, target_modules: [q_proj, v_proj]}
cluster: {workers: 1}
distill: {teacher: {name: teacher}, top_k: 4, cache: teacher-cache}
"""
SHARDED = "cluster: {workers: 2, shard: true}\n"


def main():
    sharded = "--sharded" in sys.argv
    kept = Path(__file__).with_name("releases") / (__version__ + "-sharded" * sharded)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        tiny.save_model(Path("base"), **SMALL)
        if not sharded:
            tiny.save_model(Path("teacher"), spread=0.3, **SMALL)
        tiny.write_manifest(Path("train.jsonl"), tiny.rows(12))
        tiny.write_manifest(Path("val.jsonl"), tiny.rows(4, "v"))
        Path("job.yaml").write_text(JOB + (SHARDED if sharded else DISTILLED))
        truetune("pin", "job.yaml")
        with Training("job.yaml", Path("run")) as training:
            training.wait_for_step(3)
            training.process.terminate()
            training.end(1)
        shutil.copytree(".", kept, ignore=shutil.ignore_patterns("runs", ".*", "*.log"))  # tracebacks hold paths
        truetune("train", "job.yaml")
        summary = json.loads(Path("run/summary.json").read_text())
    (kept / "ending.json").write_text(json.dumps({key: summary[key] for key in ("total_steps", "final_val")}, indent=2))
    for path in (kept / "run" / "run.json", *kept.glob("run/logs/*/*")):  # as if the folder had been moved
        path.write_text(path.read_text().replace(scratch, "/tmp/kept"))


if __name__ == "__main__":
    main()
