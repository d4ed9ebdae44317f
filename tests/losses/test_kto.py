"""KTO against a plain loop with two models, and against TRL; and its rows, from a user's file on."""

import json
from pathlib import Path

import pytest
import torch

from tests import plain, sessions, tiny
from truetune.errors import InputError
from truetune.job.hashes import hash_file
from truetune.model.forward import packed

TRAIN = {"batch_size": 4, "epochs": 3, "learning_rate": 1e-3, "lr_scheduler": "constant", "warmup_steps": 0}


def write_job(model, lora=None, **kto):
    rows, val = tiny.feedback_rows(12), tiny.feedback_rows(4, "v")
    return tiny.write_job(Path(), model, rows, val, lora=lora, train=TRAIN | {"shuffle": False}, kto=kto)


def plain_loss(folder, beta, good_weight, bad_weight):
    frozen = plain.load(folder)

    def log_ratios(model, prompts, answers):
        rows = [
            {"prompt": one["prompt"], "target": other["answer"]} for one, other in zip(prompts, answers, strict=True)
        ]
        sums = [
            torch.stack([-plain.score(each, [x])[0] * (len(x[0]) - x[1]) for x in plain.encode(folder, rows)])
            for each in (model, frozen)
        ]
        return sums[0] - sums[1].detach()

    def loss_of(model, rows):
        kl = log_ratios(model, rows, [rows[-1], *rows[:-1]]).mean().detach().clamp(min=0)
        losses = [
            good_weight * (1 - torch.sigmoid(beta * (ratio - kl)))
            if row["good"]
            else bad_weight * (1 - torch.sigmoid(beta * (kl - ratio)))
            for row, ratio in zip(rows, log_ratios(model, rows, rows), strict=True)
        ]
        return torch.stack(losses).mean(), {"kl": kl.item()}

    return loss_of


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("bloom", {"dropout": 0})])
def test_the_loss_follows_a_plain_loop(model_of, monkeypatch, family, lora):
    monkeypatch.setitem(packed.MICRO_BATCH_TOKENS, "cpu", 20)
    settings = {"beta": 0.2, "good_weight": 1.5, "bad_weight": 0.7}
    job = write_job(folder := model_of(family), lora, **settings)
    session, model = sessions.fresh(job), sessions.fresh(job, recorded=sessions.EAGER).trainer.model.module
    expected = plain.train(model, tiny.feedback_rows(12), **TRAIN, loss_of=plain_loss(folder, **settings))
    assert max(step["kl"] for step in expected) > 0.05
    for ours, theirs in zip(sessions.train(session), expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-4)


def test_it_agrees_with_trl(llama):
    pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import KTOConfig, KTOTrainer

    rows = [{"prompt": x["prompt"], "completion": x["answer"], "label": x["good"]} for x in tiny.feedback_rows(12)]
    settings = {
        "per_device_train_batch_size": 4,
        "max_steps": 6,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
    }
    settings |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none", "save_strategy": "no"}
    config = KTOConfig("trl", **settings, gradient_checkpointing=False)
    data, tokenizer = Dataset.from_list(rows), AutoTokenizer.from_pretrained(llama, pad_token="~")
    trainer = KTOTrainer(plain.load(llama), plain.load(llama), config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    by_prompt = {tuple(tokenizer.encode(row["prompt"])): row for row in tiny.feedback_rows(12)}
    its_order = [by_prompt[tuple(row["prompt_ids"])] for row in trainer.train_dataset]  # it shuffles them once
    job = tiny.write_job(Path(), llama, its_order, train=TRAIN | {"shuffle": False}, kto={"good_weight": 1})
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert [step["loss"] for step in sessions.train(sessions.fresh(job), 6)] == pytest.approx(theirs, abs=1e-4)


def test_the_weights_follow_the_balance_and_a_resume_changes_no_byte(cli, llama):
    shown = cli("check", job := write_job(llama, lora={})).stdout
    assert (
        "answers            8 good, 4 bad" in shown and "weights            1 for a good answer, 2 for a bad" in shown
    )
    whole, _ = sessions.finish(job, "output=whole", "train.shuffle=true")
    with sessions.begin(job, "train.shuffle=true") as session:
        sessions.train(session, 4)
        session.save()
    resumed, _ = sessions.finish(job, "train.shuffle=true")
    assert hash_file(whole / "model/model.safetensors") == hash_file(resumed / "model/model.safetensors")
    assert cli("report", whole).returncode == cli("audit", whole).returncode == 0


def test_feedback_rows_and_kto_go_only_with_each_other(llama):
    with pytest.raises(InputError, match=r"line 1: the row is feedback, which may hold a bad answer"):
        sessions.plan(tiny.write_job(Path(), llama, tiny.feedback_rows(4)))
    with pytest.raises(InputError, match=r"line 1: the row says neither good nor bad"):
        sessions.plan(tiny.write_job(Path(), llama, tiny.rows(4), kto={}))


SAID = [("2+2?", "Four.", True), ("2+2?", "Five.", False), ("2+2?", "4", True), ("3+3?", "Seven.", False)]


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    ("row_of", "flags"),
    [
        (lambda q, a, good: {"prompt": chat(q, a)[:1], "completion": chat(q, a)[1:], "label": good}, []),
        (lambda q, a, good: {"messages": chat(q, a), "kto_tag": good}, []),
        (lambda q, a, good: {"q": q, "a": a, "vote": "👍" if good else "👎"}, ["--prompt=q", "--target=a", "--chat"]),
    ],
)
def test_thumbs_are_imported_as_feedback_or_as_pairs(cli, row_of, flags):
    Path("in.jsonl").write_text("\n".join(json.dumps(row_of(*each)) for each in SAID))
    if flags:
        assert "--feedback vote" in cli("data", "import", "in.jsonl", *flags, "--output=a").refusal()
        flags = [*flags, "--feedback=vote"]

    def imported(*more):
        outcome = cli("data", "import", "in.jsonl", *flags, *more, "--output=a", "--overwrite")
        assert outcome.returncode == 0, outcome.stderr
        return list(map(json.loads, Path("a").read_text().splitlines()))

    assert [(x["prompt"][0]["content"], x["answer"][0]["content"], x["good"]) for x in imported()] == SAID
    pairs = [(x["chosen"][0]["content"], x["rejected"][0]["content"]) for x in imported("--pairs")]
    assert pairs == [("Four.", "Five."), ("4", "Five.")]
