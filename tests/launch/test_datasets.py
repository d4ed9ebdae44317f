"""Ray Data's two stages, with many chunks and many tasks."""

import json
import os
import subprocess
import sys

from tests import plain, tiny

PROGRAM = """
import json, sys
from pathlib import Path
from truetune.data import manifest
from truetune.data.packs import read_steps
from truetune.data.tokenize.cache import TokenCache
from truetune.job.file import load_job
from truetune.launch import datasets
from truetune.launch.cluster.connect import ray_cluster
from truetune.preflight.checks import check_inputs, examine
from truetune.preflight.model_info import outline_model

manifest.CHUNK_BYTES, datasets.EXAMPLES_PER_TASK = 700, 14
job = load_job(Path("job.yaml"))
inputs = check_inputs(job, Path("job.yaml"))
outline = outline_model(job, inputs.base)
with ray_cluster(job.cluster, lambda: None):
    tokens = datasets.tokenise_manifests(inputs.manifests["train"], TokenCache.of(outline.encoder, None))
    delivery = datasets.Delivery.of(examine(inputs, outline, {"train": tokens.index_tables()}).training, tokens)
    for rank in range(3):
        tables = delivery.dataset(rank, 3).iter_batches(batch_size=None, batch_format="pyarrow")
        for step in (step for table in tables for step in read_steps(table)):
            examples = {e.id: e.tokens.tolist() for pack in step.packs for e in pack.examples}
            print(json.dumps([rank, step.number, examples]))
"""


def test_each_rank_gets_every_step_in_order_and_each_row_arrives_once_an_epoch(cluster, tmp_path, llama):
    rows = tiny.rows(71)
    tiny.write_job(tmp_path, llama, rows, train={"batch_size": 7, "packs_per_step": 4, "epochs": 2})
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | cluster, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shares = [json.loads(line) for line in done.stdout.splitlines()]
    assert [share[:2] for share in shares] == [[rank, step] for rank in range(3) for step in range(1, 23)]
    expected = sorted((row["id"], tokens) for row, (tokens, _) in zip(rows, plain.encode(llama, rows), strict=True))
    for epoch in (range(1, 12), range(12, 23)):
        assert sorted(item for _, step, examples in shares if step in epoch for item in examples.items()) == expected
