"""An objective that the source knows nothing of needs only its class, its section, and a key in `Job`."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pydantic.fields import FieldInfo

from tests import plain, sessions, tiny
from tests.finished import read_json
from truetune.job.method import Method
from truetune.job.schema import Job
from truetune.job.section import ObjectiveSection
from truetune.losses.objective import LossOutput, Objective
from truetune.model.forward import contract, packed
from truetune.runs.record import RunRecord

ROWS, VAL = tiny.alike_rows(13), tiny.rows(5, "v")
TRAIN = {"batch_size": 6, "epochs": 2, "learning_rate": 0.003}


class Margin(Objective):
    """Pushes each example's mean log-probability above a margin."""

    metrics = ("mean_logprob",)

    def divisor(self, step):
        return step.examples

    def loss_and_backward(self, output, examples):
        logprobs, _, backward = output.sequence_logprobs()
        logprobs.requires_grad_()
        means = torch.stack([each.mean() for each in logprobs.split([len(e.targets) for e in examples])])
        losses = F.softplus(self.settings.margin - means)
        backward(*torch.autograd.grad(losses.sum(), logprobs))
        return LossOutput(losses.detach(), means > self.settings.margin, {"mean_logprob": means.detach()})


class MarginSection(ObjectiveSection):
    margin: float = -1.0

    @property
    def method(self):
        return Method(f"{__name__}:Margin", title="log-probability margin", metrics={"mean_logprob": "higher"})


@pytest.fixture(autouse=True)
def _in_the_schema():
    """Does what the line `margin: MarginSection | None = None` in `Job` would. No other code is changed."""

    def rebuild():
        for model in (Job, RunRecord):  # a record holds its job
            model.model_rebuild(force=True)

    Job.model_fields["margin"] = FieldInfo.from_annotated_attribute(MarginSection | None, None)
    rebuild()
    yield
    del Job.model_fields["margin"]
    rebuild()


def plain_loss(model, examples):
    means = torch.stack([-plain.score(model, [example])[0] for example in examples])
    figures = {"mean_logprob": means.mean().item(), "token_accuracy": (means > -6).double().mean().item()}
    return F.softplus(-6 - means).mean(), figures


@pytest.fixture
def job(tmp_path):
    return lambda model: tiny.write_job(
        tmp_path, model, ROWS, VAL, margin={"margin": -6}, train=TRAIN | {"shuffle": False}
    )


@pytest.mark.parametrize(("family", "path"), [("llama", "fast"), ("gemma2", "fast"), ("bloom", "plain")])
def test_a_class_and_a_section_are_all_that_it_takes(job, model_of, monkeypatch, family, path):
    monkeypatch.setitem(packed.MICRO_BATCH_TOKENS, "cpu", 40)
    monkeypatch.setitem(contract.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    session, reference = sessions.fresh(job(model := model_of(family))), plain.load(model)
    assert session.environment["path"] == path
    assert session.planned.inputs.identity["margin.margin"] == -6
    steps = sessions.train(session)
    expected = plain.train(reference, plain.encode(model, ROWS), **TRAIN, loss_of=plain_loss)
    for step, wanted in zip(steps, expected, strict=True):
        assert {name: step[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    loss, figures = plain_loss(reference, plain.encode(model, VAL))
    final = session.validations[-1]
    assert (final["val_loss"], final["val_mean_logprob"]) == pytest.approx((loss.item(), figures["mean_logprob"]), 1e-4)


def test_its_run_finishes_with_the_step_that_its_own_metric_chooses(cli, job, llama):
    path, choice = job(llama), ("train.keep=best", "train.best_by=val_mean_logprob", "train.eval_every=1")
    session = sessions.begin(path, *choice)
    sessions.train(session, 2)
    session.close()
    session = sessions.begin(path, *choice)
    assert len(sessions.train(session)) == 4
    summary = session.finish()
    run = Path(session.folder.path)

    best = max(session.validations[1:], key=lambda point: point["val_mean_logprob"])
    assert (summary["kept_step"], summary["final_val"]["mean_logprob"]) == (best["step"], best["val_mean_logprob"])
    loss, _ = plain_loss(plain.load(run / "model"), plain.encode(llama, VAL))
    assert summary["final_val"]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert read_json(run / "run.json")["job"]["margin"] == {"margin": -6}
    card = (run / "model/README.md").read_text()
    assert "log-probability margin" in card and "mean_logprob" in card
    assert cli("verify", run).returncode == 0
    assert "margin.margin was -6" in cli("check", path, *choice, "margin.margin=-5").refusal()


def test_two_objectives_are_refused(cli, job, llama):
    message = cli("check", job(llama), f"distill.teacher.name={llama}").refusal()
    assert "distill and margin each choose the loss" in message
