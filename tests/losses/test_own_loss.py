"""A user's loss, in a job and in a Session, against a plain loop under autograd."""

import argparse
import functools
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests import plain, sessions, tiny
from tests.commands import ROOT, truetune
from tests.finished import read_json
from truetune import InputError, TruetuneError
from truetune.api.function_pin import function_pin

EXAMPLES = ROOT / "examples" / "losses.py"
ROWS = [row | {"metadata": {"weight": n % 4 / 2}} for n, row in enumerate(tiny.alike_rows(12))]
VAL = tiny.rows(3, "v")  # with no weights, since a validation doesn't call the function
SCHEDULE = {"batch_size": 4, "learning_rate": 0.003, "epochs": 2}


def job_of(model, function=None, **sections):
    sections |= {"loss": {"function": function}} if function else {}
    return tiny.write_job(Path.cwd(), model, ROWS, VAL, train=SCHEDULE | {"shuffle": False}, **sections)


def plain_loss(name):
    def loss_of(model, batch):
        examples = [example for example, _ in batch]
        logits = plain.supervised_logits(model, examples)
        targets = torch.tensor([token for tokens, start in examples for token in tokens[start:]])
        terms = {"ce_loss": F.cross_entropy(logits, targets).item()}
        if name == "label_smoothing":
            return F.cross_entropy(logits, targets, label_smoothing=0.1), terms
        by_token = torch.tensor([w for (tokens, start), w in batch for _ in tokens[start:]])
        return (by_token * F.cross_entropy(logits, targets, reduction="none")).mean(), terms

    return loss_of


@pytest.mark.parametrize("name", ["weighted", "label_smoothing"])
@pytest.mark.parametrize(
    ("family", "frozen_head", "path"),
    [("llama", False, "fast"), ("gemma2", True, "fast"), ("granite", False, "fast"), ("bloom", True, "plain")],
)
def test_the_shipped_losses_train_as_a_plain_loop_does(model_of, name, family, frozen_head, path):
    base, lora = model_of(family), {"lora": {"r": 4, "dropout": 0}} if frozen_head else {}
    session, model = sessions.begin(job_of(base, f"{EXAMPLES}:{name}", **lora)), plain.load(base)
    if frozen_head:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"), model)
        assert not model.load_state_dict(session.trainer.model.trained, strict=False).unexpected_keys
    batch = list(zip(plain.encode(base, ROWS), (row["metadata"]["weight"] for row in ROWS), strict=True))
    expected = plain.train(model, batch, **SCHEDULE, loss_of=plain_loss(name))
    found = [{key: step[key] for key in expected[0]} for step in sessions.train(session)]
    assert found == [pytest.approx(step, rel=2e-4) for step in expected]
    assert session.environment["path"] == path
    cross_entropy, _ = plain.score(model, plain.encode(base, VAL))
    assert session.validations[-1]["val_loss"] == pytest.approx(cross_entropy.item(), 2e-4)


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("mixtral", {"output_router_logits": True})])
def test_minus_the_sum_is_cross_entropy_to_the_byte_and_keeps_a_routers_loss(model_of, family, settings):
    job = job_of(model_of(family, **settings), lora={})
    usual, own = sessions.fresh(job), sessions.fresh(job)
    expected, found = sessions.train(usual), sessions.train(own, loss=lambda logprobs, **_: -logprobs.sum())
    assert sessions.weights(own).equal(sessions.weights(usual))
    assert [step["loss"] for step in found] == pytest.approx([step["loss"] for step in expected])


def test_a_sessions_function_gives_the_bytes_of_the_jobs(llama):
    in_job = sessions.fresh(job_of(llama, f"{EXAMPLES}:weighted"))
    passed = sessions.fresh(job_of(llama), loss=runpy.run_path(EXAMPLES)["weighted"])
    for session in (in_job, passed):
        sessions.train(session)
    assert sessions.weights(passed).equal(sessions.weights(in_job))


@pytest.mark.slow
def test_the_command_on_sharded_workers_gives_a_sessions_bytes(cluster, store, llama):
    job = job_of(llama, f"{EXAMPLES}:weighted", lora={})
    ours, _ = sessions.finish(job, "output=ours")
    truetune("train", job, "cluster.workers=2", "cluster.shard=true", f"mlflow.tracking_uri={store}", env=cluster)
    outputs = [read_json(folder / "run.json")["outputs"]["adapter"] for folder in (ours, Path("runs/tiny"))]
    assert outputs[0]["adapter_model.safetensors"] == outputs[1]["adapter_model.safetensors"]


def test_a_jobs_function_is_pinned_by_its_file_wherever_that_is(llama, cli):
    Path("mine.py").write_text(EXAMPLES.read_text())
    job = job_of(llama, "mine.py:weighted")
    with sessions.begin(job) as session:
        sessions.train(session, 2)
    assert "loss.function was" in cli("check", job, "loss.function=mine.py:label_smoothing").refusal()
    Path("mine.py").rename("moved.py")
    sessions.finish(job, "loss.function=moved.py:weighted")
    assert cli("verify", "runs/tiny").returncode == 0
    Path("moved.py").write_text(EXAMPLES.read_text() + "SMOOTHING = 0.2\n")
    assert "loss.function: moved.py has changed" in cli("verify", "runs/tiny").stderr
    assert "loss.function.sha256 was" in cli("train", job, "loss.function=moved.py:weighted").refusal()


def scaled(factor):
    return lambda logprobs: -factor * logprobs.sum()


def test_a_session_resumes_only_with_the_loss_that_it_had(llama):
    job = job_of(llama)
    with sessions.begin(job, loss=scaled(2)) as session:
        sessions.train(session, 2)
    session = sessions.begin(job)
    for other, now in ((scaled(3), "a function"), (None, "the job's own")):
        with pytest.raises(InputError, match=f"until step 2 .* and now it is {now}"):
            sessions.train(session, loss=other)
    sessions.train(session, 1, loss=scaled(2))
    session.save()
    sessions.train(session, 1, loss=scaled(3))  # within a Session, the program may change it
    session._run_resources.close()  # as a crash would
    assert sessions.train(sessions.begin(job), loss=scaled(3))[0]["step"] == 4


def test_a_program_with_two_losses_resumes_and_one_loss_can_be_changed_on_purpose(llama):
    job = job_of(llama)
    for number in (1, 2):
        with sessions.begin(job) as session:
            step = next(session.steps())
            session.forward_backward(step)
            session.forward_backward(step, loss=scaled(2))
            assert session.optim_step()["step"] == number
    for number, options in enumerate([{}, {"loss": scaled(2), "change_loss": True}], 1):
        with sessions.begin(job, "output=staged", **options) as session:
            assert sessions.train(session, 1)[0]["step"] == number


def test_a_functions_pin_follows_its_code_and_constants_but_not_its_layout():
    def pin(source):
        exec(source, names := {"__name__": "notebook", "functools": functools, "torch": torch, "argparse": argparse})
        return function_pin(names["f"])

    source = "K = 2\ndef g(x): return x * K\ndef f(logprobs, e=0.1): return g(logprobs).sum() * e"
    assert pin(source) == pin(f"# a comment\n\n{source}  # another")
    changed = [source.replace(*pair) for pair in (("2", "3"), ("x * K", "x + K"), ("0.1", "0.2"), ("sum", "mean"))]
    changed += [f"{source}\nf = functools.partial(f, e={e})" for e in (1, 2)]
    module = "class M(torch.nn.Module):\n def forward(self, logprobs): return self.k * {}\nf = M()\nf.k = {}"
    changed += [module.format(*pair) for pair in ((1, 1), (1, 2), (2, 1))]
    for holder, read in (("argparse.Namespace(g={})", "h.g"), ("dict(g={})", "h['g']"), ("torch.tensor({})", "h")):
        changed += [f"h = {holder.format(g)}\ndef f(logprobs): return {read}" for g in (1, 2)]
    assert len({pin(each) for each in [source, *changed]}) == 1 + len(changed)


def test_check_shows_what_logits_cost(llama, cli):
    longest = max(len(tokens) - start for tokens, start in plain.encode(llama, ROWS))
    assert "logits" not in cli("check", job_of(llama, f"{EXAMPLES}:weighted")).stdout.replace(str(Path.cwd()), "")
    assert "a whole example's at once" in cli("check", job := job_of(llama, f"{EXAMPLES}:label_smoothing")).stdout
    assert sessions.begin(job).planned.memory().parts["the loss's logits"] == 5 * 4 * longest * tiny.VOCABULARY


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(model, inputs): pass", "names model, which it can't be given"),
        ("def g(logprobs): pass", "has no function f"),
        ("import nowhere", "loading it raised ModuleNotFoundError at line 1"),
        ("def f(metadata):\n  return metadata['w']", 'on the row "t0", raised KeyError at line 2'),
        ("def f(logprobs): pass", "returned a NoneType"),
        ("def f(logprobs): return -logprobs", r"returned the shape ["),
        ("def f(logprobs): return -logprobs.sum().item()", "no gradient"),
        ("def f(logits): return logits.detach().exp().sum()", "no gradient"),
    ],
)
def test_check_refuses_a_function_that_can_not_train(llama, cli, source, message):
    Path("mine.py").write_text(source)
    assert message in cli("check", job_of(llama, "mine.py:f")).refusal()


def test_a_nan_names_its_row_and_a_plain_zero_leaves_a_row_out(llama):
    session = sessions.begin(job_of(llama))
    step = next(session.steps())
    with pytest.raises(TruetuneError, match='NaN or far too large, on the examples "t1"\\.'):
        session.forward_backward(step, loss=lambda logprobs, metadata: logprobs.sum() / (metadata["weight"] - 0.5))
    session.forward_backward(step, loss=lambda logprobs: 0)
    assert session.optim_step()["grad_norm"] == 0


def test_it_is_refused_beside_another_objective(llama, gemma, cli):
    job = job_of(llama, distill={"teacher": {"name": str(gemma)}})
    assert "distill and loss each choose" in cli("check", job, f"loss.function={EXAMPLES}:weighted").refusal()
    with pytest.raises(InputError, match="distill section chooses the loss"):
        sessions.begin(job, loss=scaled(1))
