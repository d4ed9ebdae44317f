"""The loop against the plain one, without Ray."""

import pytest
import torch
from transformers import AttentionInterface

from tests import plain, sessions, tiny
from tests.model.faults import leaky_attention
from truetune.errors import InputError, TruetuneError
from truetune.model.device import Device, choose_device
from truetune.model.forward import packed
from truetune.train import build, trainer

ROWS, VAL = tiny.rows(21), tiny.rows(7, "v")
TRAIN = {"batch_size": 6, "epochs": 2, "learning_rate": 0.003}


def column(steps, name):
    return [step[name] for step in steps]


def job_of(folder, model, lora=None, **train):
    return tiny.write_job(folder, model, ROWS, VAL, lora=lora, train=TRAIN | {"shuffle": False} | train)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr_scheduler": "linear", "lr_min_factor": 0.3, "weight_decay": 0.5, "epochs": 4},
        {"lr_scheduler": "constant", "warmup_steps": 0, "max_grad_norm": 0},
        {"max_grad_norm": 0.1, "warmup_steps": 2, "epochs": 4},
    ],
)
@pytest.mark.parametrize("exact", [True, False])
def test_steps_match_the_plain_loop(tmp_path, llama, settings, exact):
    steps = sessions.train(sessions.fresh(job_of(tmp_path, llama, exact=exact, **settings)))
    expected = plain.train(plain.load(llama), plain.encode(llama, ROWS), **TRAIN | settings)
    for name in ("loss", "grad_norm", "lr"):
        assert column(steps, name) == pytest.approx(column(expected, name), rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_that_comparison_fails_when_examples_leak(tmp_path, model_of, monkeypatch, family):
    monkeypatch.setitem(AttentionInterface._global_mapping, packed.PACKED, leaky_attention)
    unchecked = lambda model, device, *_: (packed.PackedForward(model, device), None)  # noqa: E731
    monkeypatch.setattr(build, "choose_forward", unchecked)
    model = model_of(family)
    steps = sessions.train(sessions.fresh(job_of(tmp_path, model)))
    expected = plain.train(plain.load(model), plain.encode(model, ROWS), **TRAIN)
    assert column(steps, "loss") != pytest.approx(column(expected, "loss"), rel=1e-3)


def test_validation_runs_first_after_each_epoch_and_on_request(tmp_path, llama):
    session = sessions.fresh(job_of(tmp_path, llama, eval_every=3, max_steps=7))
    sessions.train(session)
    validations = session.validations
    assert column(validations, "step") == [0, 3, 4, 6, 7]
    loss, accuracy = plain.score(plain.load(llama), plain.encode(llama, VAL))
    assert validations[0]["val_loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert validations[0]["val_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
    assert validations[0]["val_token_accuracy"] == accuracy


@pytest.mark.parametrize(("family", "lora"), [("llama", {"dropout": 0.2}), ("gpt2", None)])
def test_dropout_follows_the_seed_and_not_what_ran_before(tmp_path, model_of, family, lora):
    model = model_of(family, **({} if lora else {"resid_pdrop": 0.2, "attn_pdrop": 0.2}))

    job = job_of(tmp_path, model, lora)
    start = sessions.fresh(job).trainer.model.module.state_dict()

    def trained(*overrides):
        session = sessions.fresh(job, *overrides)
        session.trainer.model.module.load_state_dict(start)  # or LoRA's start alone would follow the seed
        sessions.reports(session, lambda _: torch.rand(len(overrides)))
        return sessions.weights(session)

    assert torch.equal(trained(), trained("train.eval_every=1"))
    assert not torch.equal(trained(), trained("train.seed=1"))
    assert not lora or not torch.equal(trained(), trained("lora.dropout=0"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("lora", [None, {"dropout": 0}])
def test_half_precision_stays_near_fp32_and_keeps_fp32_weights(tmp_path, llama, monkeypatch, precision, lora):
    monkeypatch.setattr(trainer, "FIRST_LOSS_SCALE", 256.0)
    job = job_of(tmp_path, llama, lora)
    session = sessions.fresh(job, device=Device(torch.device("cpu"), precision))
    half, full = sessions.train(session), sessions.train(sessions.fresh(job))
    assert session.trainer.forward.name == "fast"
    assert column(half, "loss") != column(full, "loss")
    assert column(half, "loss") == pytest.approx(column(full, "loss"), rel=0.02)
    assert half[0]["grad_norm"] == pytest.approx(full[0]["grad_norm"], rel=0.05)
    assert sessions.weights(session).dtype == torch.float32


def test_an_fp16_overflow_skips_the_step_and_halves_the_scale(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(trainer, "FIRST_LOSS_SCALE", 2.0**30)
    session = sessions.fresh(job_of(tmp_path, llama), device=Device(torch.device("cpu"), "fp16"))
    before, step = sessions.weights(session), next(session.planned_steps("train"))
    assert session.trainer.step(step).grad_norm is None
    assert session.trainer.loss_scale == 2.0**29
    assert torch.equal(sessions.weights(session), before)
    norm = next(filter(None, (session.trainer.step(step).grad_norm for _ in range(30))))
    assert norm == pytest.approx(sessions.train(sessions.fresh(job_of(tmp_path, llama)))[0]["grad_norm"], rel=0.02)


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_bad_numbers_stop_the_run_before_they_reach_the_weights(tmp_path, llama, fault):
    session = sessions.fresh(job_of(tmp_path, llama))
    before, norm = sessions.weights(session), session.trainer.model.module.model.norm
    if fault == "loss":
        norm.register_forward_hook(lambda _, __, out: out * torch.nan)
    else:
        norm.weight.register_hook(lambda grad: grad * 1e9)
    with pytest.raises(TruetuneError, match=rf'Step 1: a {fault} is NaN.* "t0", "t1", "t2", "t3", "t4", "t5"\.'):
        session.trainer.step(next(session.planned_steps("train")))
    assert torch.equal(sessions.weights(session), before)


def test_a_bad_loss_names_only_the_examples_that_have_it(tmp_path, llama):
    rows = [*ROWS[:3], tiny.row("poisoned", "the cat#"), *ROWS[3:]]
    session = sessions.fresh(tiny.write_job(tmp_path, llama, rows, train={"shuffle": False, "packs_per_step": 1}))
    [poison] = tiny.tokenizer().encode("#")
    embedding = session.trainer.model.module.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, out: out.masked_fill((ids[0] == poison)[..., None], torch.nan))
    with pytest.raises(TruetuneError, match=r'Step 1: a loss is NaN.* on the examples "poisoned"\.'):
        session.trainer.step(next(session.planned_steps("train")))


def test_a_step_out_of_order_is_never_trained_on(tmp_path, llama):
    session = sessions.fresh(job_of(tmp_path, llama))
    with pytest.raises(InputError, match="it was given step 2, but the next one is 1"):
        session.forward_backward(next(session.planned_steps("train", 2)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_off_cuda_falls_back_with_a_warning(precision):
    device, [warning] = choose_device(False, precision)
    assert device.precision == "fp32"
    assert precision in warning


def test_weights_that_are_missing_are_refused_and_never_made_up(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    config = model / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    with pytest.raises(InputError, match=r"no weights of the right shape .* model\.layers\.2"):
        sessions.fresh(job_of(tmp_path, model))


def test_a_tie_is_correct_only_for_the_token_that_greedy_decoding_takes(tmp_path):
    model = plain.load(folder := tiny.save_model(tmp_path / "model", tie_word_embeddings=False))
    model.lm_head.weight.data.zero_()
    model.save_pretrained(folder)
    _, accuracy = plain.score(model, plain.encode(folder, VAL))
    assert sessions.fresh(job_of(tmp_path, folder)).evaluate()["val_token_accuracy"] == accuracy < 0.2


@pytest.mark.parametrize("lora", [None, {"dropout": 0}])
def test_weights_that_get_no_gradient_are_not_decayed(tmp_path, monkeypatch, lora):
    for module in ("loading", "lora_targets"):  # so that the tower counts as trained
        monkeypatch.setattr(f"truetune.model.weights.{module}.carried_weights", lambda _: set())
    session = sessions.fresh(job_of(tmp_path, tiny.save_with_vision_tower(tmp_path / "model"), lora, weight_decay=0.5))
    before = {name: weight.detach().clone() for name, weight in session.trainer.model.trained.items()}
    sessions.train(session)
    changed = {name for name, weight in session.trainer.model.trained.items() if not weight.equal(before[name])}
    assert changed == {name for name in before if "language_model" in name} != before.keys()
