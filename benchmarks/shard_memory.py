"""A worker's peak memory on SmolLM2-360M, unsharded and sharded over 1, 2 and 4 workers, through the real command.

python -m benchmarks.shard_memory [--lora]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.timed_runs import run
from tests import gsm8k, tiny
from truetune.job.hashes import hash_files

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = [(False, 1, False), (True, 1, False), (True, 2, False), (True, 4, False), (True, 4, True)]


def measure(job, shard, workers, checkpointing):
    """The fullest worker's peak in MiB, the losses, and the hashes of the weights."""
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [f"cluster.shard={shard}", f"cluster.workers={workers}", f"output={scratch}/run"]
        overrides += [f"train.activation_checkpointing={checkpointing}", f"mlflow.tracking_uri=sqlite:///{scratch}/db"]
        run(["-m", "truetune", "train", job, *overrides], cwd=scratch)
        lines = run(["-m", "truetune", "logs", f"{scratch}/run", "--json"]).splitlines()
        hashes = hash_files(Path(scratch, "run"), ["model/*.safetensors"])
    events = [json.loads(line)["data"] for line in lines]
    losses = [data["loss"] for data in events if "loss" in data]
    return max(data.get("peak_memory_mb", 0) for data in events), losses, hashes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true", help="of rank 16, in place of every weight")
    lora = {"dropout": 0} if parser.parse_args().lora else None
    print("| `cluster.shard` | workers | activation checkpointing | peak MiB per worker | ratio | last loss |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        rows, train = gsm8k.rows(), {"batch_size": 4, "packs_per_step": 4, "shuffle": False}
        job = tiny.write_job(Path(folder), MODEL, rows[:8], rows[-4:], lora=lora, train=train)
        results = []
        for settings in SETTINGS:
            results.append(measure(job, *settings))
            peak, losses, _ = results[-1]
            cells = [*(str(value).lower() for value in settings), peak, f"{peak / results[0][0]:.2f}", losses[-1]]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    if any(result[1:] != results[1][1:] for result in results[2:]):
        raise SystemExit("The sharded runs differ in their losses or their bytes.")


if __name__ == "__main__":
    main()
