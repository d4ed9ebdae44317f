"""Places on a real S3 server, and the commands that take them."""

import json
import os
from pathlib import Path

import pytest

from tests import tiny
from tests.adapters import save_adapter
from tests.commands import free_port, truetune
from tests.s3_server import CREDENTIALS
from truetune.errors import InputError
from truetune.job.base_model import fetch_weights, find_model
from truetune.job.file import load_job
from truetune.job.hashes import hash_files
from truetune.job.schema import Model
from truetune.storage import arrow_path
from truetune.storage.location import copy_tree, files_in, locate

NAMES = ["plain", "a b+c", "100%25", "what?#", "訓練", "data.jsonl.gz"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", NAMES)
def test_a_name_survives_being_printed_listed_and_copied(remote, name):
    (remote / name / name).write_bytes(b"content")
    assert locate(str(remote / name / name)).read_bytes() == b"content"
    assert list(files_in(remote)) == [f"{name}/{name}"]
    with (remote / name).local_copy() as copy:
        assert (copy / name).read_bytes() == b"content"


def test_file_uris_are_local_paths():
    assert locate("file:///a%20b/c") == locate("file://localhost/a b/c") == Path("/a b/c")


def test_a_new_folder_replaces_the_old_one_only_if_it_is_finished(remote):
    (remote / "old").write_bytes(b"")
    with pytest.raises(KeyError), remote.new_folder() as draft:
        (draft / "half").write_bytes(b"")
        raise KeyError
    assert list(files_in(remote)) == ["old"]
    with remote.new_folder() as draft:
        (draft / "new").write_bytes(os.urandom(2 * arrow_path.REQUEST_BYTES + 1))
        expected = hash_files(draft)
    assert hash_files(remote) == expected


def test_pin_and_check_give_the_same_at_a_uri_as_on_a_disk(cli, remote, tmp_path, llama, monkeypatch):
    monkeypatch.setattr("truetune.data.manifest.CHUNK_BYTES", 1000)
    job = tiny.write_job(tmp_path, llama, tiny.rows(50))
    expected = cli("check", job).stdout
    copy_tree(locate(tmp_path), remote)
    copy_tree(locate(llama), remote / "base")
    Path("far.yaml").write_text(
        f"name: far\noutput: {remote}/run\nmodel: {{name: {remote}/base}}\ndata: {{train: {remote}/train.jsonl}}\n"
        "train: {epochs: 1}"
    )
    assert cli("pin", "far.yaml").returncode == 0
    assert load_job(Path("far.yaml")).data.train.sha256 == load_job(job).data.train.sha256
    actual = cli("check", "far.yaml").stdout
    assert actual.replace(f"{remote}/base", str(llama)).replace(str(remote), str(tmp_path)) == expected
    assert not (remote / "run").exists()


def test_a_model_is_fetched_once_and_again_when_it_is_replaced(remote, llama):
    def fetched():
        fetch_weights(base := find_model(Model(name=str(remote))))
        return base.folder / "model.safetensors"

    copy_tree(locate(llama), remote)
    first = fetched().stat()
    assert fetched().read_bytes() == (llama / "model.safetensors").read_bytes()
    assert (fetched().stat().st_ino, fetched().stat().st_mtime_ns) == (first.st_ino, first.st_mtime_ns)
    (remote / "model.safetensors").write_bytes(b"another")
    assert fetched().read_bytes() == b"another"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train.path=s3://bucket/none.jsonl", "s3://bucket/none.jsonl: can't read the manifest (No such file"),
        ("model.name=s3://bucket/none", "the folder s3://bucket/none has no config.json"),
        ("output=s3://no-such-bucket/run", "there is no s3://no-such-bucket. Make the bucket"),
        ("output=s4://bucket/run", "s4://bucket: pyarrow can't open it"),
        ("output=s3://bucket/run?endpoint=x", "Unexpected query parameter"),
    ],
)
def test_refusals(cli, s3, tmp_path, llama, override, message):
    assert message in cli("check", tiny.write_job(tmp_path, llama, tiny.rows(3)), override).refusal()


def test_credentials_in_a_uri_are_refused_and_not_repeated():
    with pytest.raises(InputError, match=r"^s3://\*\*\*@bucket/run: holds credentials"):
        locate("s3://id:se/cret@bucket/run")


def test_the_endpoint_may_be_in_the_uri_and_a_wrong_secret_is_not_repeated(s3, remote):
    event = {"timestamp": 1.0, "component": "trainer", "event_type": "training_step", "data": {"step": 1}}
    (remote / "log.jsonl").write_bytes(json.dumps(event).encode())
    uri = f"{remote}/log.jsonl?endpoint_override={s3['AWS_ENDPOINT_URL']}"
    nowhere = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    assert json.loads(truetune("logs", uri, "--json", env=nowhere).stdout) == event

    message = truetune("logs", uri, env={"AWS_SECRET_ACCESS_KEY": "wrong-4d2e"}, expect=1).stderr
    assert "the storage failed" in message
    assert "AWS_SECRET_ACCESS_KEY" in message
    assert not any(secret in message for secret in ("wrong-4d2e", *CREDENTIALS.values()))


def test_import_and_merge_read_and_write_uris(cli, remote, llama):
    (remote / "a.csv").write_bytes(b"prompt,completion\n1,2\n")
    assert cli("data", "import", remote / "a.csv", "--output", remote / "a.jsonl").returncode == 0
    assert json.loads((remote / "a.jsonl").read_bytes())["target"] == "2"
    copy_tree(locate(Path(save_adapter("a", llama, target_modules="all-linear"))), remote / "a")
    for adapter, output in (("a", "here"), (remote / "a", remote / "there")):
        assert cli("merge", "--base-model", llama, "--adapters", adapter, "--output", output).returncode == 0
    assert (remote / "there/model.safetensors").read_bytes() == Path("here/model.safetensors").read_bytes()
    again = cli("merge", "--base-model", llama, "--adapters", "a", "--output", remote / "there")
    assert "already holds this merge" in again.stdout
    other = save_adapter("b", llama, target_modules=["q_proj"])
    assert (
        "already holds"
        in cli("merge", "--base-model", llama, "--adapters", other, "--output", remote / "there").refusal()
    )
