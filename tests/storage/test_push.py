"""`truetune push`, with the hub's own client, against a stand-in."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.storage.stand_ins import HANG_UP, WritableHub


@pytest.fixture
def hub(monkeypatch):
    with WritableHub().serving() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "writer")
        yield hub


@pytest.fixture
def run(prompted):
    return Path(shutil.copytree(prompted("pairs").folder, "run"))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_sends_the_runs_own_files_in_private_and_replaces_nothing_unasked(cli, hub, run):
    (run / "model/README.md").write_text("My card.")
    expected = files_of(run / "model")
    (run / "model/notes.txt").write_text("Not for others.")
    done = cli("push", run, "org/new")
    assert (hub.private, hub.files) == (True, expected), done.stderr
    assert "--overwrite" in cli("push", run / "adapter", "org/new").refusal() and hub.files == expected
    assert cli("push", run / "adapter", "org/new", "--overwrite").returncode == 0
    assert hub.files.items() >= files_of(run / "adapter").items() and "model.safetensors" not in hub.files


def test_a_public_repository_gets_nothing_unless_that_is_said(cli, hub, run):
    hub.private = False
    assert "in public. Pass --public" in cli("push", run, "org/new").refusal() and not hub.files
    assert cli("push", run, "org/new", "--public").returncode == 0 and hub.files


def test_with_no_token_it_says_how_to_get_one(cli, hub, run, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", "nowhere")
    assert "hf auth login" in cli("push", run, "org/new").refusal() and not hub.files


def test_changed_or_unknown_files_are_refused_before_any_request(cli, hub, run):
    assert "no recorded hashes" in cli("push", ".", "org/new").refusal()
    assert "made no gguf/" in cli("push", run / "gguf", "org/new").refusal()
    with (run / "model/model.safetensors").open("ab") as file:
        file.write(b" ")
    assert "model.safetensors has changed" in cli("push", run, "org/new").refusal()
    assert not hub.requests


@pytest.mark.parametrize(("request_", "fault"), [("PUT /blob", 400), ("commit/main", HANG_UP), ("create", 403)])
def test_a_failure_leaves_nothing_half_there_and_the_same_command_ends_it(cli, hub, run, request_, fault):
    cue = hub.fail(request_, fault)
    failed = cli("push", run, "org/new")
    assert failed.returncode and "Error: " in failed.stderr and not hub.files
    cue.times = 0
    assert cli("push", run, "org/new").returncode == 0 and hub.files == files_of(run / "model")
