"""An S3 server behind a proxy that fails on cue, is slow, or allows only a prefix."""

import os
import pickle
import subprocess
import sys

import pyarrow
import pytest

from tests import tiny
from tests.commands import free_port, truetune
from tests.storage.stand_ins import CUT_SHORT, HANG_UP, S3Proxy
from truetune.errors import OutageError, StorageError, TruetuneError
from truetune.job.base_model import fetch_weights, find_model, hash_model
from truetune.job.schema import Model
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.failure import lasting_cause
from truetune.runs.folder import RunFolder
from truetune.storage import arrow_path, retries
from truetune.storage.location import copy_tree, files_in, locate


@pytest.mark.parametrize("fault", [500, 502, 503, 429, HANG_UP])
def test_each_operation_outlasts_a_passing_fault(proxy, proxied, no_pauses, tmp_path, fault):
    def despite(method, operation):
        cue = proxy.fail(f"^{method} ", fault, times=3)
        result = operation()
        assert cue.times == 0
        return result

    (tmp_path / "up").write_bytes(b"uploaded")
    despite("(PUT|POST)", lambda: (proxied / "a").write_bytes(b"written"))
    despite("(PUT|POST)", lambda: (proxied / "b").upload(tmp_path / "up"))
    assert despite("HEAD", (proxied / "a").stat).st_size == 7
    assert despite("GET", (proxied / "a").read_bytes) == b"written"
    assert despite("GET", lambda: sorted(files_in(proxied))) == ["a", "b"]
    despite("GET", lambda: (proxied / "b").download(tmp_path / "down"))
    assert (tmp_path / "down").read_bytes() == b"uploaded"
    despite("DELETE", (proxied / "a").unlink)
    assert list(files_in(proxied)) == ["b"]


def test_a_read_that_is_cut_short_carries_on_from_the_right_byte(proxy, proxied, no_pauses):
    (proxied / "a").write_bytes(content := os.urandom(3000))
    with (proxied / "a").open("rb", buffering=1000) as file:
        first, cue = file.read(1000), proxy.fail("^GET ", CUT_SHORT, times=2)
        assert first + file.read(2000) == content
    assert cue.times == 0


def test_a_long_outage_is_named_waited_out_once_and_left_to_a_restart(proxy, proxied, no_pauses, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_S", 0.05)
    cue = proxy.fail("", 503)
    with pytest.raises(OutageError, match=r"down or overloaded\. Run the same command again") as raised:
        (proxied / "a").read_bytes()
    assert lasting_cause(raised.value, RunFolder(proxied)) is None

    monkeypatch.setattr(retries, "PATIENCE_S", 60)
    proxy.requests.clear()
    with pytest.raises(OutageError):
        (proxied / "a").read_bytes()
    assert len(proxy.requests) == 1

    cue.times = 0
    (proxied / "a").write_bytes(b"back")
    cue.times = 2
    assert (proxied / "a").read_bytes() == b"back"


def test_no_connection_is_an_outage_only_of_a_store_that_has_answered(s3, remote, no_pauses, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_S", 0.05)
    with pytest.raises(StorageError, match=r"can't be reached.*Check the network"):
        locate(f"{remote}?endpoint_override=http://127.0.0.1:{free_port()}").exists()
    with S3Proxy(s3["AWS_ENDPOINT_URL"]).serving() as proxy:
        path = locate(f"{remote}?endpoint_override={proxy.url}")
        assert not path.exists()
    with pytest.raises(OutageError):
        path.exists()


def test_a_refusal_is_not_retried(proxy, proxied, no_pauses):
    proxy.fail("", 403)
    with pytest.raises(StorageError, match=r"Check that the credentials.*under this prefix"):
        (proxied / "a").write_bytes(b"")
    assert len(proxy.requests) == 1


def test_an_upload_holds_few_parts_and_one_that_fails_leaves_the_old_file(
    proxy, proxied, remote, no_pauses, tmp_path, monkeypatch
):
    monkeypatch.setattr(arrow_path, "PARTS_IN_FLIGHT", 1)
    (source := tmp_path / "large").write_bytes(content := os.urandom(2**20) * 31)
    (proxied / "large").write_bytes(b"old")
    cue = proxy.fail("partNumber=2", 403)
    with pytest.raises(StorageError):
        (proxied / "large").upload(source)
    assert (remote / "large").read_bytes() == b"old"

    cue.fault, cue.times = 503, 1
    held, answer, before = [], proxy.answer, pyarrow.total_allocated_bytes()
    proxy.answer = lambda *request: (answer(*request), held.append(pyarrow.total_allocated_bytes() - before))[0]
    (proxied / "large").upload(source)
    assert arrow_path.PART_BYTES <= max(held) < 2.5 * arrow_path.PART_BYTES
    assert (remote / "large").read_bytes() == content


def test_a_file_with_too_many_parts_is_refused_before_any_is_sent(proxy, proxied, tmp_path):
    (source := tmp_path / "sparse").touch()
    os.truncate(source, 98 * 2**30)
    with pytest.raises(TruetuneError, match=r"has 98\.0 GiB.*at most 97\.7 GiB"):
        (proxied / "large").upload(source)
    assert not proxy.requests


def test_a_role_with_only_its_prefix_can_keep_a_run(cli, proxy, proxied, remote, tmp_path, llama):
    proxy.prefix, job = f"{remote.name}/", tiny.write_job(tmp_path, llama, tiny.rows(3))
    assert cli("check", job, f"output={proxied}").returncode == 0
    assert "under this prefix" in cli("check", job, f"output={proxied.parent / 'theirs'}").refusal()

    assert not proxied.exists()
    checkpoints = Checkpoints(RunFolder(proxied), "ours")
    for step in (1, 2, 3, 4, 5):
        with checkpoints.new(step) as folder:
            (folder / "weights").write_text(str(step))
    checkpoints.thin_out(5, {})
    (checkpoints.path(5) / "weights").unlink()
    assert checkpoints.newest(print) == 4
    assert checkpoints.steps() == [3, 4]
    assert proxied.is_dir()
    assert not files_in(checkpoints.path(1))


def test_ray_trains_file_system_needs_only_the_prefix_and_retries(proxy, proxied, remote, no_pauses):
    proxy.prefix, name = f"{remote.name}/", f"{proxied.address}/checkpoints/list.json"
    filesystem = pickle.loads(pickle.dumps(proxied.filesystem))
    assert filesystem == (proxied / "checkpoints").filesystem  # or Ray Train refuses a checkpoint
    filesystem.create_dir(f"{proxied.address}/checkpoints")
    assert filesystem.get_file_info(name).type.name == "NotFound"
    proxy.fail("", 503, times=4)
    with filesystem.open_output_stream(name) as file:
        file.write(b"[]")
    assert filesystem.open_input_stream(name).read() == (remote / "checkpoints/list.json").read_bytes() == b"[]"


def test_a_model_at_a_uri_gets_its_licence_if_it_can_and_keeps_its_hashes(proxy, proxied, remote, llama):
    copy_tree(locate(llama), remote)
    hashes = hash_model(base := find_model(Model(name=str(proxied))))
    for name in ("LICENSE", "NOTICE", "USE_POLICY.md", "README.md"):
        (remote / name).write_bytes(name.encode())
    cue = proxy.fail("/LICENSE", 403)
    fetch_weights(base)
    assert not (base.folder / "LICENSE").exists()
    cue.times = 0
    assert find_model(Model(name=str(proxied))) == base
    assert hash_model(base) == hashes
    assert {path.name: path.read_text() for path in base.folder.glob("[A-Z]*")} == {
        name: name for name in ("LICENSE", "NOTICE", "USE_POLICY.md")
    }


@pytest.mark.slow
def test_an_outage_longer_than_pyarrows_own_retries_is_outlasted(proxy, proxied):
    (proxied / "a").write_bytes(b"content")
    cue = proxy.fail("", 503, times=40)  # pyarrow makes 31 tries at most
    assert (proxied / "a").read_bytes() == b"content"
    assert cue.times == 0


UPLOAD = """
import pathlib, re, sys
from truetune.storage.location import locate
locate(sys.argv[1]).upload(pathlib.Path(sys.argv[2]))
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_upload_over_a_slow_link_takes_little_memory(proxy, proxied, remote, tmp_path):
    proxy.bytes_per_second = 5 * 2**20
    (source := tmp_path / "large").touch()
    os.truncate(source, 700 * 2**20)
    peak_mib = int(subprocess.check_output([sys.executable, "-c", UPLOAD, str(proxied / "large"), source])) // 1024
    print(f"peak: {peak_mib} MiB")
    assert (remote / "large").stat().st_size == 700 * 2**20
    assert peak_mib < 250


@pytest.mark.slow
def test_a_role_with_only_its_prefix_trains_through_an_outage(proxy, proxied, remote, tmp_path, llama):
    proxy.prefix = f"{remote.name}/"
    cue = proxy.fail("(PUT|POST) .*optimizer", 503, times=40)
    job = tiny.write_job(tmp_path, llama, tiny.rows(8), train={"batch_size": 4, "checkpoint_every": 1})
    settings = [f"output={proxied}", "cluster.workers=2", "cluster.max_restarts=0", "cluster.timeout_minutes=5"]
    truetune("train", job, *settings)
    assert cue.times == 0
    truetune("verify", proxied, "--replay", "--from", "1", "--workers", "2")
