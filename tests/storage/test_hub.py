"""A model on a hub that fails on cue."""

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.commands import free_port
from tests.data.importing.files import read
from tests.storage.stand_ins import COMMIT, HANG_UP, Hub
from truetune.errors import InputError, OutageError, StorageError
from truetune.job.base_model import fetch_adapter, fetch_weights, find_model, hash_model, is_hub_adapter
from truetune.job.schema import Model
from truetune.runs.failure import lasting_cause
from truetune.storage import retries

MODEL = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights"}
LICENCES = {"LICENSE": b"terms", "NOTICE": b"notice", "USE_POLICY.md": b"policy"}


@pytest.fixture
def point_at(monkeypatch):
    def point_at(url):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")

    return point_at


@pytest.fixture
def hub(monkeypatch, tmp_path, point_at, no_pauses):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's own retries
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with Hub(MODEL | LICENCES | {"README.md": b"", "original/LICENSE": b"other"}).serving() as hub:
        point_at(hub.url)
        yield hub


def fetched(name="org/model", **settings):
    fetch_weights(base := find_model(Model(name=name, **settings)))
    assert base.revision == COMMIT
    return {path.name: path.read_bytes() for path in base.folder.iterdir()}


@pytest.mark.parametrize(
    ("request_", "fault"),
    [
        ("HEAD .*config.json", 503),
        ("HEAD .*config.json", HANG_UP),
        ("/tree/", 503),  # where the library returns a part of the model as if it were whole
        ("/tree/", 429),
        ("GET .*tokenizer.json", 502),
        ("GET .*model.safetensors", 500),
    ],
)
def test_a_passing_fault_is_outlasted(hub, request_, fault):
    cue = hub.fail(request_, fault, times=9)  # more than the library's own tries
    assert fetched() == MODEL | LICENCES
    assert cue.times == 0


@pytest.mark.parametrize("request_", ["", "/tree/", "GET .*model.safetensors"])
def test_a_long_outage_is_named_and_left_to_a_restart(hub, monkeypatch, request_):
    monkeypatch.setattr(retries, "PATIENCE_S", 0)
    hub.fail(request_, 503)
    with pytest.raises(OutageError, match=r"the hub failed \(HTTP 503\)\. It is down or overloaded\. Try") as raised:
        fetched()
    assert lasting_cause(raised.value, None) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "org/modle"}, "neither a folder nor a model on the hub. Check the spelling"),
        ({"name": "org/gated"}, "is gated. Accept its terms"),
        ({"revision": "v9"}, 'model.revision: org/model has no revision "v9"'),
    ],
)
def test_a_mistake_is_named_and_not_retried(hub, settings, message):
    with pytest.raises(InputError, match=message):
        fetched(**settings)
    assert sum("config.json" in request for request in hub.requests) == 1


def test_no_network_and_offline_are_told_apart(hub, point_at, monkeypatch):
    point_at(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StorageError, match=r"the hub can't be reached .*Check the network"):
        fetched()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        fetched()


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("filled_by", ["truetune", "transformers"])
def test_a_cached_model_needs_no_network_and_no_licence(hub, point_at, monkeypatch, offline, filled_by):
    hub.fail("LICENSE|NOTICE|USE_POLICY", 503)
    if filled_by == "truetune":
        assert fetched() == MODEL
    else:
        for name in MODEL:
            hf_hub_download("org/model", name)
    point_at(f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert fetched() == MODEL


def test_licences_are_in_no_hash(hub):
    assert set(hash_model(base := find_model(Model(name="org/model")))) == set(MODEL)
    assert (base.folder / "LICENSE").read_bytes() == b"terms"


def test_an_adapter_is_found_through_a_passing_fault_and_a_cached_model_waits_for_none(hub):
    fetched()
    cue = hub.fail("", 503, times=100)
    assert not is_hub_adapter("org/model")
    assert cue.times > 90
    hub.files, cue.times = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"}, 9
    constants.HF_HUB_CACHE += "-empty"
    assert is_hub_adapter("org/model")
    assert (fetch_adapter("org/model") / "adapter_model.safetensors").read_bytes() == b"lora"


def test_a_data_set_is_imported_at_one_commit(hub, cli):
    def imported(*arguments):
        outcome = cli("data", "import", *arguments, "--text", "q", "--output", "out.jsonl", "--overwrite")
        return [row["text"] for row in read()] if outcome.returncode == 0 else outcome.refusal(), outcome

    names = ["a/train-00000-of-00002", "a/train-00001-of-00002", "a/test-00000-of-00001", "b/train"]
    hub.files = {f"{name}.csv": f"q\n{name}\n".encode() for name in names} | {"README.md": b""}
    assert "Pass --subset" in imported("org/model")[0]
    texts, outcome = imported("org/model", "--subset", "a")
    assert texts == names[:2] and f"name it as org/model@{COMMIT}" in outcome.stderr
    assert all(COMMIT in request for request in hub.requests if "/resolve/" in request)
    texts, outcome = imported(f"org/model@{COMMIT}", "--split", "test")
    assert texts == names[2:3] and "may change" not in outcome.stderr
    assert imported("hf://datasets/org/model/b/train.csv")[0] == names[3:]
    hub.card = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": "b/*"}]}]}
    assert imported("org/model", "--revision", COMMIT)[0] == names[3:]
    assert "has no revision" in imported("org/model", "--revision", "v9")[0]
    assert "is missing" in imported("org/other")[0]


@pytest.mark.parametrize(
    ("config", "result"),
    [
        ({"data_files": "*.csv"}, ["a"]),
        ({"data_files": "**/a.csv"}, ["a", "en/a"]),
        ({"data_dir": "en"}, ["en/a"]),
        ({"data_dir": "en", "data_files": "a.csv"}, ["en/a"]),
        ({"data_files": "fr/train-*"}, "has 1 of the 2 shards"),
        ({"data_files": ["a.csv", "b.csv"]}, 'has no file "b.csv"'),
    ],
)
def test_a_data_sets_card_chooses_its_files(hub, cli, config, result):
    hub.files = {f"{name}.csv": f"text\n{name}\n".encode() for name in ("a", "en/a", "fr/train-00000-of-00002")}
    hub.card = {"configs": [config]}
    outcome = cli("data", "import", "org/model", "--output", "out.jsonl")
    assert result in outcome.refusal() if isinstance(result, str) else [row["text"] for row in read()] == result
