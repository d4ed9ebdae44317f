"""`cache --prune` goes by last use, and spares what another process is using."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub.utils import _cache_assets

from tests import tiny
from truetune.job.model_cache import cache_folder
from truetune.kernels import compiler
from truetune.model.forward.passed_checks import PassedCheck
from truetune.storage import usage
from truetune.storage.location import locate

USER = """
import sys
from truetune.storage import location, usage
usage.use(location.locate(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def another_process_using(entry):
    with subprocess.Popen(
        [sys.executable, "-c", USER, str(entry)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as it:
        it.stdout.readline()
        yield it


def teacher_entry(cache):
    entry = cache / f"v1-{'0' * 32}"
    (entry / "part-00000.bin").write_atomically(b"logits")
    return entry


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, time.time() - 31 * 86400))


@pytest.fixture
def assets(monkeypatch, tmp_path):
    monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.mark.parametrize("kind", ["tokens", "models", "checks"])
def test_an_old_entry_that_was_just_read_is_kept(cli, llama, assets, kind):
    job = tiny.write_job(Path(), llama, tiny.rows(4))
    make, read = {
        "tokens": [lambda: cli("check", job)] * 2,
        "models": [lambda: (cache_folder("a") / "config.json").touch(), lambda: cache_folder("a")],
        "checks": [PassedCheck("a").record, PassedCheck("a").exists],
    }[kind]
    make()
    age(assets)
    read()
    assert "Deleted 0 of 1 " in cli("cache", "--prune", "--kind", kind).stdout
    age(assets)
    assert "Deleted 1 of 1 " in cli("cache", "--prune", "--kind", kind).stdout


def test_loading_the_kernels_is_a_use(cli, assets):
    compiler.library.__wrapped__()  # as in a new process
    age(assets)
    compiler.library.__wrapped__()
    assert " 0.0 " in cli("cache", "--kind=kernels").stdout


@pytest.mark.parametrize("place", ["local", "remote"])
def test_an_entry_is_spared_until_its_user_ends(cli, request, place):
    cache = request.getfixturevalue("remote") if place == "remote" else locate("cache")
    entry = teacher_entry(cache)
    with another_process_using(entry):
        assert "in use" in cli("cache", cache).stdout
        assert "Deleted 0 of 1 " in cli("cache", cache, "--prune", "--older-than=0").stdout
        assert (entry / "part-00000.bin").exists()
    assert "Deleted 1 of 1 " in cli("cache", cache, "--prune", "--older-than=0").stdout
    assert not entry.exists()


def test_a_long_use_counts_until_its_end(cli):
    with another_process_using(teacher_entry(locate("cache"))):
        age(Path("cache"))
    assert "Deleted 0 of 1 " in cli("cache", "cache", "--prune").stdout


def test_a_killed_user_holds_nothing():
    Path("kernels.so").touch()
    with another_process_using("kernels.so") as user:
        assert not usage.delete_if_unused(locate("kernels.so"))
        user.kill()
    assert usage.delete_if_unused(locate("kernels.so"))
    assert not Path("kernels.so").exists()
