"""Errors that would only repeat, as the system and the libraries really raise them."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests import finished, sessions, tiny
from tests.commands import HUNG, TRUETUNE
from truetune.errors import TruetuneError
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.failure import lasting_cause, translate_errors
from truetune.runs.folder import RunFolder
from truetune.storage.location import locate


def cause_of(action, folder):
    with pytest.raises(Exception) as raised:
        action()
    return lasting_cause(raised.value, RunFolder(locate(folder)))


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**55), lambda: bytearray(2**60)])
def test_running_out_of_memory_would_repeat(tmp_path, allocate):
    assert str(cause_of(allocate, tmp_path)).startswith("Out of memory")


def test_running_out_of_memory_names_the_settings_to_change(tmp_path, llama):
    estimate = sessions.plan(tiny.write_job(tmp_path, llama, tiny.rows(2)), "cluster.gpus_per_worker=1").memory()
    large = replace(estimate.student, total=10**9, trainable=10**9, layers=32)
    with (
        pytest.raises(TruetuneError) as raised,
        translate_errors(RunFolder(locate(tmp_path)), replace(estimate, student=large).advice()),
    ):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    assert f"needs about {20e9 / 2**30 + 0.8:.1f} GiB" in str(raised.value)
    assert "Carry on with cluster.shard=true cluster.workers=2 (" in str(raised.value)
    assert "Start again in another output with lora.r=16 model.quantize=nf4 (" in str(raised.value)
    assert ", or lora.r=16 (" in str(raised.value)


def test_other_errors_may_not_repeat(tmp_path):
    assert cause_of(lambda: torch.ones(2) @ torch.ones(3), tmp_path) is None
    assert cause_of((tmp_path / "missing").read_text, tmp_path) is None


# In a mount namespace of its own: fills the run's disk after two checkpoints, then makes it read-only.
FULL_DISK = """
mount -t tmpfs -o size=8m tmpfs disk
"$@" output=disk/run cluster.workers=1 2> full.err &
until [ -d disk/run/checkpoints/step-000006 ] || ! kill -0 $!; do sleep 0.05; done
while kill -0 $! 2> /dev/null; do cat /dev/zero >> disk/filler 2> /dev/null; sleep 0.05; done
wait $!; echo $? > full.status
mount -o remount,ro disk
"$@" output=disk/run 2> read-only.err; echo $? > read-only.status
cp -r disk/run run
"""


@pytest.mark.slow
def test_a_full_or_read_only_disk_gives_one_message_and_keeps_the_last_checkpoint(lora_run, tmp_path):
    unshare = ["unshare", "--mount", "--map-root-user"]
    if sys.platform != "linux" or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    (tmp_path / "disk").mkdir()
    subprocess.run([*unshare, "bash", "-c", FULL_DISK, "-", *TRUETUNE, "train", lora_run.job], check=True, timeout=HUNG)

    full, read_only = ((tmp_path / f"{name}.err").read_text() for name in ("full", "read-only"))
    assert [(tmp_path / f"{name}.status").read_text() for name in ("full", "read-only")] == ["1\n", "2\n"], full
    assert "No space left on device. Free some space" in full.splitlines()[-1]
    assert "Traceback" not in full
    assert "read-only" in read_only
    assert len(read_only.splitlines()) == 1
    assert [path.name for path in tmp_path.glob("run/logs/*")] == ["attempt-001"]

    run_id = finished.read_json(tmp_path / "run" / "run.json")["run_id"]
    assert Checkpoints(RunFolder(locate(tmp_path / "run")), run_id).newest(pytest.fail) >= 6
    assert [run.info.status for run in finished.mlflow_runs(tmp_path / "run")] == ["FAILED"]
