"""Short ways for a test to drive a `truetune.Session`, with no MLflow and no sample answers."""

import json
import shutil
import uuid
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

from truetune import Session
from truetune.data.shares import TokenTables
from truetune.job.file import load_job
from truetune.preflight.inputs import check_inputs
from truetune.preflight.planning import plan_run, tokenise_here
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


def reports(session, after_each=lambda report: None):
    """Takes the remaining steps. Returns the loop's report of each step, validation and epoch, on any worker."""
    seen, write = [], session._loop.on_report

    def on_report(report):
        write(report)
        seen.append(report)
        after_each(report)

    with mock.patch.object(session._loop, "on_report", on_report):
        train(session)
    return seen


def save_copy(session, output):
    """Saves, and copies the run's folder, so that another Session can resume from here. Every worker calls it."""
    session.save()
    if session.trainer.group.leads:
        shutil.copytree(session.folder.path, output)


def begin_as_release_0_2(job):
    """Leaves the record of a run that has begun, in format 1 and with no `prompting`."""
    with begin(job) as session:
        path = Path(session.folder.record)
    record = json.loads(path.read_text())
    del record["prompting"]
    path.write_text(json.dumps(record | {"format_version": 1, "outputs": None}))


def plan(job, *overrides):
    """Makes the job's checks, and returns what a Session has as `planned`. It loads no weights and starts no run."""
    inputs = check_inputs(load_job(job, overrides), job)
    return plan_run(inputs, tokenise_here(inputs))


def train_tables(planned):
    tables = list(tokenise_here(planned.inputs)["train"])
    return TokenTables(tables, map(len, tables))


def examples(planned):
    """Returns the training examples, in file order."""
    return list(train_tables(planned).examples(planned.data.indexes["train"].examples.rows))
