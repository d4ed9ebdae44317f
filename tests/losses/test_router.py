"""The router's load-balancing loss, against transformers' own on one example at a time."""

import pytest
import torch

from tests import families, plain, sessions, tiny

ROWS, TRAIN = tiny.alike_rows(8), {"batch_size": 4, "learning_rate": 1e-3}
ASKS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def transformers_loss(model, examples):
    counts = torch.tensor([len(tokens) - start for tokens, start in examples])
    outputs = [model(torch.tensor([x]), labels=torch.tensor([[-100] * start + x[start:]])) for x, start in examples]
    loss, router = (
        torch.stack([each[key] for each in outputs]) @ (counts / counts.sum()) for key in ("loss", "aux_loss")
    )
    return loss, {"router_loss": router.item(), "ce_loss": loss.item() - 0.5 * router.item()}


@pytest.mark.parametrize(
    ("family", "overrides", "recorded"),
    [
        ("mixtral", ["train.packs_per_step=1"], None),
        ("mixtral", ["train.packs_per_step=4", "cluster.shard=true", "train.activation_checkpointing=true"], None),
        ("mixtral", [], sessions.EAGER),
        *((family, [], None) for family in ("qwen3_moe", "gpt_oss", "qwen3_next")),
    ],
)
def test_it_is_transformers_own_however_examples_are_packed(tmp_path, group_of_one, family, overrides, recorded):
    model = families.save_model(tmp_path / "model", family, **ASKS)
    job = tiny.write_job(tmp_path, model, ROWS, train=TRAIN | {"shuffle": False})
    session = sessions.fresh(job, *overrides, recorded=recorded)
    assert (session.environment["path"] == "plain") == bool(recorded)
    expected = plain.train(plain.load(model), plain.encode(model, ROWS), loss_of=transformers_loss, **TRAIN)
    for step, theirs in zip(sessions.train(session), expected, strict=True):
        assert {name: step[name] for name in theirs} == pytest.approx(theirs, rel=1e-4)
    first = session.state.history[0]
    assert first["val_loss"] == pytest.approx(
        plain.score(plain.load(model), plain.encode(model, ROWS))[0].item(), rel=1e-5
    )
    assert first["val_router_loss"] > 1


def test_it_joins_a_teachers_loss_under_lora(tmp_path, llama):
    model = families.save_model(tmp_path / "model", "mixtral", **ASKS)
    job = tiny.write_job(tmp_path, model, ROWS, lora={}, distill={"teacher": {"name": str(llama)}})
    [step] = sessions.train(sessions.fresh(job))
    assert step["loss"] == pytest.approx(0.7 * 4 * step["kl_loss"] + 0.3 * step["ce_loss"] + 0.5 * step["router_loss"])


def test_a_model_that_does_not_ask_gets_none(tmp_path, model_of):
    assert "router_loss" not in sessions.train(sessions.fresh(tiny.write_job(tmp_path, model_of("mixtral"), ROWS)))[0]
