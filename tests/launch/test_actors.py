"""The actors behind `eval` and `data generate` on a cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import os, pathlib
from truetune.job.schema import Cluster
from truetune.launch.cluster.connect import ray_cluster
from truetune.launch.evaluation import map_in_actors
from truetune.session.display import Display

mark = pathlib.Path("died").resolve()

def double(item):
    if item == 3 and not mark.exists():
        mark.touch()
        os._exit(1)
    return 2 * item

with ray_cluster(Cluster(), lambda: None):
    print(list(map_in_actors(lambda _: double, range(6), 1, Display(print))))
"""


@pytest.mark.slow
def test_an_actor_that_dies_is_replaced_and_the_results_keep_their_order(cluster):
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | cluster, capture_output=True, text=True)
    assert "[0, 2, 4, 6, 8, 10]" in done.stdout and Path("died").exists(), done.stderr
    assert "constructor arguments" not in done.stderr
