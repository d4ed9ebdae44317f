"""Ray Data's two stages, with many chunks and many tasks."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pytest

from tests import plain, sessions, tiny
from truetune.data import shares
from truetune.data.shares import SHARE_SCHEMA, Shares, TokenTables
from truetune.data.tokenize.tables import EXAMPLE_SCHEMA

PROGRAM = """
import json, sys
from pathlib import Path
from truetune.data import manifest
from truetune.data.shares import read_steps
from truetune.data.tokenize.cache import TokenCache
from truetune.job.file import load_job
from truetune.launch import datasets
from truetune.launch.cluster.connect import ray_cluster
from truetune.preflight.data_checks import check_data
from truetune.preflight.inputs import check_inputs

manifest.CHUNK_BYTES, datasets.EXAMPLES_PER_TASK = 700, 14
inputs = check_inputs(load_job(Path("job.yaml")), Path("job.yaml"))
info = inputs.model_info()
with ray_cluster(inputs.job.cluster, lambda: None):
    tokens = datasets.tokenise_manifests(inputs.manifests["train"], TokenCache.of(info.tokenizer, None))
    plan = check_data(inputs, info, {"train": tokens.index_tables()}).training
    plan_dataset = datasets.PlanDataset.of(plan, tokens.tables())
    assert list(plan_dataset.orders) == [1, 2]
    for rank in range(3):
        tables = plan_dataset.dataset(rank, 3).iter_batches(batch_size=None, batch_format="pyarrow")
        for step in (step for table in tables for step in read_steps(table)):
            examples = {e.id: e.tokens.tolist() for pack in step.packs for e in pack.examples}
            print(json.dumps([rank, step.number, examples]))
"""


def test_each_rank_gets_every_step_in_order_and_each_row_arrives_once_an_epoch(cluster, tmp_path, llama):
    rows = tiny.rows(71)
    job = tiny.write_job(tmp_path, llama, rows, train={"batch_size": 7, "packs_per_step": 4, "epochs": 2})
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | cluster, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [share[:2] for share in lines] == [[rank, step] for rank in range(3) for step in range(1, 23)]
    expected = sorted((row["id"], tokens) for row, (tokens, _) in zip(rows, plain.encode(llama, rows), strict=True))
    for epoch in (range(1, 12), range(12, 23)):
        assert sorted(item for _, step, examples in lines if step in epoch for item in examples.items()) == expected
    for step in sessions.fresh(job).planned_steps("train"):  # whose plan sorts each epoch itself
        delivered = {name for _, number, examples in lines if number == step.number for name in examples}
        assert delivered == {example.id for pack in step.packs for example in pack.examples}


AHEAD = """
import functools, time
from pathlib import Path
import pyarrow as pa
from truetune.job.schema import Cluster
from truetune.launch.cluster.connect import ray_cluster
from truetune.launch.datasets import PlanDataset

def gather(mark):
    mark.touch()
    yield pa.table({"number": [int(mark.stem)]})

class Marked(PlanDataset):
    def task(self, first, rank, workers):
        return functools.partial(gather, Path(f"{first}.gathered").absolute())

with ray_cluster(Cluster(), lambda: None):
    dataset = Marked(None, None, None, {}, total_steps=30, epoch_ends=[], steps_per_task=1).dataset(0, 1)
    tables = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
    next(tables)
    time.sleep(5)
    assert 2 < len(list(Path().glob("*.gathered"))) < 15, list(Path().glob("*.gathered"))
    assert [table["number"][0].as_py() for table in tables] == list(range(2, 31))
"""


def test_steps_are_gathered_only_a_few_tables_ahead_of_the_worker(cluster):
    done = subprocess.run([sys.executable, "-c", AHEAD], env=os.environ | cluster, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_the_tables_that_hold_wanted_rows_are_fetched():
    def fetch(numbers):
        fetched.extend(numbers)
        rows = ([{"id": f"{n}.{row}", "tokens": [n], "supervised": [True]} for row in range(10)] for n in numbers)
        return [pa.Table.from_pylist(some, EXAMPLE_SCHEMA) for some in rows]

    fetched, tables = [], TokenTables(range(1000), [10] * 1000, fetch)
    assert [example.id for example in tables.examples([9999, 30, 39, 40])] == ["999.9", "3.0", "3.9", "4.0"]
    assert fetched == [3, 4, 999]


@pytest.mark.parametrize(("room", "fetches"), [(3, 2), (2, 3)])
def test_shares_are_fetched_again_only_if_they_are_large_or_were_read_in_part(monkeypatch, room, fetches):
    tables = [pa.Table.from_pylist([{"number": n, "packs": []}], SHARE_SCHEMA) for n in (1, 2, 3)]
    monkeypatch.setattr(shares, "KEPT_BYTES", room * tables[0].nbytes)
    calls = []
    steps = Shares(lambda: calls.append(1) or tables)
    assert next(iter(steps)).number == 1
    assert [[step.number for step in steps] for _ in range(2)] == [[1, 2, 3]] * 2
    assert len(calls) == fetches
