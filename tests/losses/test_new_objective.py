"""The contract, tried with objectives that the source knows nothing of: losses over whole sequences."""

from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F

from tests import bare, plain, tiny
from truetune.job import file
from truetune.job.schema import Job, Section
from truetune.losses.objective import LossOutput, Objective
from truetune.model.forward import contract as forward
from truetune.model.forward import packed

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


class MarginSection(Section):
    objective: ClassVar = f"{__name__}:Margin"
    margin: float = -1.0


class JobWithMargin(Job):
    margin: MarginSection | None = None


def plain_loss(model, examples):
    means = torch.stack([-plain.score(model, [example])[0] for example in examples])
    figures = {"mean_logprob": means.mean().item(), "accuracy": (means > -6).double().mean().item()}
    return F.softplus(-6 - means).mean(), figures


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "Job", JobWithMargin)
    return lambda model: tiny.write_job(
        tmp_path, model, ROWS, VAL, margin={"margin": -6}, train=TRAIN | {"shuffle": False}
    )


@pytest.mark.parametrize(("family", "path"), [("llama", "fast"), ("gemma2", "fast"), ("bloom", "plain")])
def test_a_class_and_a_section_are_all_that_it_takes(job, model_of, monkeypatch, family, path):
    monkeypatch.setitem(packed.MICRO_BATCH_TOKENS, "cpu", 40)
    monkeypatch.setitem(forward.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    engine, reference = bare.engine(job(model := model_of(family))), plain.load(model)
    assert engine.environment["path"] == path
    assert engine.inputs.identity["margin.margin"] == -6
    steps = engine.train()
    expected = plain.train(reference, plain.encode(model, ROWS), **TRAIN, loss_of=plain_loss)
    for step, wanted in zip(steps, expected, strict=True):
        assert {name: step[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    loss, figures = plain_loss(reference, plain.encode(model, VAL))
    final = engine.state.history[-2]
    assert (final["val_loss"], final["val_mean_logprob"]) == pytest.approx((loss.item(), figures["mean_logprob"]), 1e-4)


def test_two_objectives_are_refused(cli, job, llama):
    message = cli("check", job(llama), f"distill.teacher.name={llama}").refusal()
    assert "distill and margin each choose the loss" in message
