"""Checkpoint folders: written whole, checked, and thinned out."""

import json
import shutil

import pytest

from truetune.errors import InputError
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.storage.location import locate


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(RunFolder(locate(tmp_path)), "ours")
    for step in (5, 10):
        save(checkpoints, step)
    return checkpoints


def save(checkpoints, step):
    with checkpoints.new(step) as folder:
        (folder / "weights").write_text(f"after step {step}")


def edit_index(folder, **entries):
    index = folder / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | entries))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "weights").write_text("after step 11"),
        lambda folder: (folder / "weights").unlink(),
        lambda folder: (folder / "checkpoint.json").unlink(),
        lambda folder: (folder / "checkpoint.json").write_text(""),
        lambda folder: (folder / "checkpoint.json").write_text("[]"),
        lambda folder: (folder / "checkpoint.json").write_bytes(b"\xff\x00\xfe"),
        lambda folder: edit_index(folder, run_id="theirs"),
        lambda folder: edit_index(folder, sha256=None),
        lambda folder: shutil.copytree(folder.with_name("step-000005"), folder, dirs_exist_ok=True),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(checkpoints, damage):
    warnings = []
    assert checkpoints.newest(warnings.append) == 10
    damage(checkpoints.path(10))
    assert checkpoints.newest(warnings.append) == 5
    [warning] = warnings
    assert str(checkpoints.path(10)) in warning
    assert checkpoints.steps() == [5]
    assert checkpoints.path(10).with_name("damaged-step-000010").is_dir()
    save(checkpoints, 10)
    assert checkpoints.newest(warnings.append) == 10


def test_a_later_format_is_refused_and_not_passed_over(checkpoints):
    edit_index(checkpoints.path(10), format_version=5)
    with pytest.raises(InputError, match=r"format_version is 5.*Upgrade"):
        checkpoints.newest(print)


@pytest.mark.parametrize("step", [10, 15])
def test_a_save_that_fails_leaves_the_checkpoints_as_they_were(checkpoints, tmp_path, step):
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(OSError, match="full"), checkpoints.new(step) as folder:
        (folder / "weights").write_text("half")
        raise OSError("full")
    assert sorted(tmp_path.rglob("*")) == before
    assert checkpoints.newest(pytest.fail) == 10


def test_the_last_three_and_the_best_are_kept(checkpoints):
    (checkpoints.folder.checkpoints / "step-000005 copy").mkdir()
    for step in (15, 20, 25, 30):
        save(checkpoints, step)
    checkpoints.thin_out(30, {0: 1.0, 5: 3.0, 10: 2.0, 20: 2.5})
    assert checkpoints.steps() == [10, 20, 25, 30]
    assert (checkpoints.folder.checkpoints / "step-000005 copy").exists()


def test_in_an_object_store_a_checkpoint_counts_once_it_has_its_index(remote):
    checkpoints, warnings = Checkpoints(RunFolder(remote), "ours"), []
    for step in (5, 10, 15, 20, 25):
        save(checkpoints, step)
    (checkpoints.path(30) / "weights").write_bytes(b"a crash came before the index")
    assert checkpoints.newest(pytest.fail) == 25

    (checkpoints.path(25) / "weights").write_bytes(b"other bytes")
    assert checkpoints.newest(warnings.append) == 20
    assert "weights has changed" in warnings[0]
    assert (remote / "checkpoints/damaged-step-000025/weights").read_bytes() == b"other bytes"

    save(checkpoints, 35)
    checkpoints.thin_out(35, {5: 1.0, 10: 2.0})
    assert sorted(path.name for path in remote.glob("checkpoints/step-*")) == [f"step-{n:06d}" for n in (5, 15, 20, 35)]


def test_a_run_keeps_its_last_checkpoints_and_its_best_and_no_pickle(lora_run):
    best = min(json.loads((lora_run.folder / "summary.json").read_text())["epochs"], key=lambda e: e["val_loss"])
    lasting = [1, 2, 4, 5, 10, 20, 30]  # the first epoch's quarters, and the ends of every other epoch
    kept = sorted(lora_run.folder.glob("checkpoints/step-*"))
    assert {int(path.name[5:]) for path in kept} == {5 * best["epoch"], 36, 39, 40, *lasting}
    names = {"checkpoint.json", "state.json", "weights.safetensors", "optimizer.safetensors"}
    assert {file.name for path in kept for file in path.iterdir()} == names
