"""Short ways for a test to drive a `truetune.Session`, with no MLflow and no sample answers."""

import uuid
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

from truetune import Session
from truetune.runs.record import read_record
from truetune.session import worker

EAGER = {"path": "plain"}  # as `recorded`
OPEN = ExitStack()  # conftest.py closes it after each test


def begin(job, *overrides, device=None, recorded=None, **options):
    """Opens the job's run in its own output. `device` and `recorded` stand in for what the worker would find."""
    build = worker.build_trainer
    with ExitStack() as patches:
        if device:
            patches.enter_context(mock.patch.object(worker, "choose_device", lambda *_: (device, [])))
        if recorded:
            as_if = lambda config, device, _, *more: build(config, device, recorded, *more)  # noqa: E731
            patches.enter_context(mock.patch.object(worker, "build_trainer", as_if))
        session = Session(job, "train.samples=0", *overrides, **{"verbose": False, "track": False} | options)
    OPEN.callback(session._run_resources.close)
    return session


def fresh(job, *overrides, **options):
    """Opens the job's run at step 0, in an output that nothing else uses."""
    return begin(job, *overrides, f"output={Path(job).resolve().with_name(f'scratch-{uuid.uuid4().hex}')}", **options)


def train(session, steps=None, **options):
    """Takes the remaining steps, or so many, and returns each one's metrics."""
    metrics = []
    for step in session.steps():
        session.forward_backward(step, **options)
        metrics.append(session.optim_step())
        if len(metrics) == steps:
            break
    return metrics


def finish(job, *overrides, **options):
    """Runs the job to its end. Returns its folder and its warnings."""
    session = begin(job, *overrides, **options)
    train(session)
    session.finish()
    return Path(session.folder.path), read_record(session.folder).warnings


def weights(session):
    return torch.cat([weight.detach().flatten() for weight in session.trainer.model.trained.values()])
