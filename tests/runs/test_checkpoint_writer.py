"""Checkpoints that are written while training goes on."""

import errno
import threading
from contextlib import closing

import pytest

from tests import sessions, tiny
from truetune.runs.checkpoints import store
from truetune.runs.checkpoints.writer import CheckpointWriter
from truetune.runs.folder import RunFolder
from truetune.storage.location import locate
from truetune.train import state


@pytest.fixture
def started(tmp_path, llama):
    """A session after its first step, with its writer and its checkpoints."""
    session = sessions.fresh(tiny.write_job(tmp_path, llama, tiny.rows(6), train={"batch_size": 2, "warmup_steps": 0}))
    sessions.train(session, steps=1)
    checkpoints = store.Checkpoints(RunFolder(locate(tmp_path)), "ours")
    with closing(CheckpointWriter(session.trainer, checkpoints, 1)) as writer:
        yield session, writer, checkpoints


def held_back(monkeypatch, module, name):
    """Makes a function wait for the event that is returned."""
    go, function = threading.Event(), getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: go.wait(60) and function(*arguments))
    return go


def assert_holds(checkpoints, session, weights):
    assert checkpoints.newest(pytest.fail) == 1
    assert not sessions.weights(session).equal(weights)
    assert state.load_state(session.trainer, checkpoints.path(1)).step == 1
    assert sessions.weights(session).equal(weights)


def test_steps_go_on_and_nothing_shows_until_it_is_whole(started, monkeypatch):
    (session, writer, checkpoints), go = started, held_back(monkeypatch, store, "hash_files")
    weights = sessions.weights(session)
    writer.start(session.state)
    for step in session.planned_steps("train", 2):
        session.trainer.step(step)
        session.state.step += 1
    assert (writer.is_busy(), checkpoints.steps()) == (True, [])
    go.set()
    assert writer.finish() > 0
    assert not writer.is_busy()
    assert_holds(checkpoints, session, weights)


def test_on_a_cpu_only_the_update_waits_for_the_weights_to_be_read(started, monkeypatch):
    (session, writer, checkpoints), go = started, held_back(monkeypatch, state, "save_file")
    weights = sessions.weights(session)
    writer.start(session.state)
    wait = session.trainer.before_update
    session.trainer.before_update = lambda: (go.set(), wait())
    session.trainer.step(next(session.planned_steps("train", 2)))
    writer.finish()
    assert_holds(checkpoints, session, weights)


def test_a_failed_write_leaves_nothing_and_is_raised_between_steps(started, monkeypatch):
    def save_half(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    session, writer, checkpoints = started
    monkeypatch.setattr(state, "save_file", save_half)
    writer.start(session.state)
    session.trainer.step(next(session.planned_steps("train", 2)))
    writer.close()
    with pytest.raises(OSError, match="No space"):
        writer.is_busy()
    assert checkpoints.steps() == []
