"""Saving and loading between any two reports, and fp16's loss scale across workers."""

import json

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from tests import sessions, tiny
from tests.finished import TIMINGS
from truetune.model.device import Device
from truetune.runs.checkpoints.store import Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.storage.location import locate
from truetune.train import trainer
from truetune.train.selection import Criterion
from truetune.train.state import Snapshot

FP16 = Device(torch.device("cpu"), "fp16")
OVERFLOWING_SCALE = 2.0**19


def job_of(folder, model, lora):
    train = {"batch_size": 4, "packs_per_step": 3, "epochs": 3, "eval_every": 2, "learning_rate": 0.01}
    return tiny.write_job(folder, model, tiny.rows(9), tiny.rows(3, "v"), lora=lora, train=train)


def untimed(report):
    return report.kind, {name: value for name, value in report.metrics.items() if name not in TIMINGS}


@pytest.mark.parametrize(("lora", "device"), [({"dropout": 0.2}, None), (None, None), (None, FP16)])
def test_a_resume_after_any_report_gives_the_unbroken_run(tmp_path, llama, monkeypatch, lora, device):
    monkeypatch.setattr(trainer, "FIRST_LOSS_SCALE", OVERFLOWING_SCALE)
    monkeypatch.setattr(trainer, "LOSS_SCALE_PATIENCE", 2)
    job = job_of(tmp_path, llama, lora)
    unbroken, copies = sessions.fresh(job, device=device), []

    def save(report):
        copies.append(tmp_path / f"after-{len(copies) + 1}")
        sessions.save_copy(unbroken, copies[-1])

    reports = list(map(untimed, sessions.reports(unbroken, save)))
    skipped = ["skipped" in metrics for kind, metrics in reports if kind == "training_step"]
    assert any(skipped) == bool(device)
    assert not all(skipped)

    for done, copy in enumerate(copies, 1):
        resumed = sessions.begin(job, f"output={copy}", device=device)
        expected = reports[done:] if done > 1 else reports  # the validation of step 0 is in no checkpoint
        assert list(map(untimed, sessions.reports(resumed))) == expected
        assert torch.equal(sessions.weights(resumed), sessions.weights(unbroken))
        assert Criterion().costs(resumed.state.history) == Criterion().costs(unbroken.state.history)


def test_a_checkpoint_of_format_1_resumes(tmp_path, llama):
    """It differs in its version, and in having no count of shards and no objective's metrics."""
    job = job_of(tmp_path, llama, {})
    unbroken = sessions.fresh(job)
    sessions.train(unbroken, 4)
    sessions.save_copy(unbroken, "stopped")
    checkpoints = Checkpoints(RunFolder(locate("stopped")), read_record(unbroken.folder).run_id)
    with checkpoints.new(4) as folder:
        Snapshot.of(unbroken.trainer, unbroken.state).write(folder)
        state = json.loads((folder / "state.json").read_text())
        del state["progress"]["epoch_tally"]["term_units"]
        (folder / "state.json").write_text(json.dumps({name: state[name] for name in ("progress", "loss_scaler")}))
    index = checkpoints.path(4) / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 1}))
    resumed = sessions.begin(job, "output=stopped")
    assert len(sessions.train(resumed)) == len(sessions.train(unbroken)) == 5
    assert torch.equal(sessions.weights(resumed), sessions.weights(unbroken))


@pytest.mark.parametrize(("family", "lora"), [("llama", {"dropout": 0.2}), ("gpt2", None), ("bloom", {"dropout": 0.2})])
def test_activation_checkpointing_computes_each_layer_twice_and_changes_no_byte(tmp_path, model_of, family, lora):
    job = job_of(tmp_path, model_of(family, **{} if lora else {"resid_pdrop": 0.2, "attn_pdrop": 0.2}), lora)
    weights, calls = [], []
    for value in ("false", "true"):
        session, seen = sessions.fresh(job, f"train.activation_checkpointing={value}"), []
        mlp = next(module for name, module in session.trainer.model.module.named_modules() if name.endswith(".mlp"))
        mlp.register_forward_pre_hook(lambda module, _, seen=seen: seen.append(module.training))
        sessions.train(session)
        weights.append(sessions.weights(session))
        calls.append(sum(seen))
    assert calls[1] == 2 * calls[0] > 0
    assert torch.equal(*weights)


def train_in_fp16(rank, workers, job):
    threads, scale = torch.get_num_threads(), trainer.FIRST_LOSS_SCALE
    torch.set_num_threads(1)
    trainer.FIRST_LOSS_SCALE = OVERFLOWING_SCALE
    try:
        if workers > 1:
            dist.init_process_group("gloo", f"file://{job.with_name('group')}", world_size=workers, rank=rank)
        with sessions.begin(job, f"output={job.with_name(f'run-on-{workers}')}", device=FP16) as session:
            reports = list(map(untimed, sessions.reports(session)))
        outcome = reports, session.trainer.loss_scale, sessions.weights(session).tolist()
        torch.save(outcome, job.with_name(f"{rank}-of-{workers}"))
    finally:
        torch.set_num_threads(threads)
        trainer.FIRST_LOSS_SCALE = scale


@pytest.mark.slow
def test_fp16_skips_the_same_steps_on_any_number_of_workers(tmp_path, llama, monkeypatch):
    job = job_of(tmp_path, llama, None)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_in_fp16, (2, job), nprocs=2)
    train_in_fp16(0, 1, job)
    alone, first, second = (torch.load(tmp_path / name) for name in ("0-of-1", "0-of-2", "1-of-2"))
    assert alone[1] < OVERFLOWING_SCALE
    assert any("grad_norm" in metrics for _, metrics in alone[0])
    assert alone == first == second
