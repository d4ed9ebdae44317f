"""DPO, IPO and SimPO against a plain loop with two models, and against TRL."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests import plain, sessions, tiny
from tests.adapters import save_adapter
from tests.commands import logged, truetune
from tests.finished import mlflow_runs, read_json
from truetune.model.forward import contract, packed
from truetune.runs.checkpoints import start_logprobs
from truetune.runs.folder import RunFolder
from truetune.storage.location import locate

ROWS, VAL = tiny.preference_rows(10), tiny.preference_rows(4, "v")
TRAIN = {"batch_size": 4, "epochs": 2, "learning_rate": 3e-4, "lr_scheduler": "constant", "warmup_steps": 0}


def write_job(model, lora=None, train=None, **preference):
    train = TRAIN | {"shuffle": False} | (train or {})
    return tiny.write_job(Path(), model, ROWS, VAL, lora=lora, train=train, preference=preference)


def encode(folder, rows):
    sides = (plain.encode(folder, [row | {"target": row[name]} for row in rows]) for name in ("chosen", "rejected"))
    return list(zip(*sides, strict=True))


def plain_loss(frozen, loss="dpo", beta=0.1, sft_weight=0.0):
    def loss_of(model, pairs):
        counts = torch.tensor([[len(tokens) - start for tokens, start in pair] for pair in pairs])
        means, before = (
            torch.stack([-plain.score(each, [side])[0] for pair in pairs for side in pair]).view(-1, 2)
            for each in (model, frozen)
        )
        gained = means - before.detach()
        rewards = beta * (means if loss == "simpo" else gained * counts)
        margins = rewards[:, 0] - rewards[:, 1]
        losses = {
            "dpo": -F.logsigmoid(margins),
            "ipo": (gained[:, 0] - gained[:, 1] - 0.5 / beta) ** 2,
            "simpo": -F.logsigmoid(margins - 0.5),
        }[loss]
        ce_loss, accuracy = plain.score(model, [chosen for chosen, _ in pairs])
        terms = {"reward_margin": margins, "chosen_reward": rewards[:, 0], "rejected_reward": rewards[:, 1]}
        terms |= {"ce_loss": ce_loss, "reward_accuracy": (margins > 0).float()}
        return losses.mean() + sft_weight * ce_loss, {"token_accuracy": accuracy} | {
            k: v.mean().item() for k, v in terms.items()
        }

    return loss_of


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("llama", None, {}),
        ("llama", {"dropout": 0}, {"sft_weight": 0.3, "beta": 0.5}),
        ("gemma2", {"dropout": 0}, {"loss": "ipo"}),
        ("llama", None, {"loss": "simpo", "beta": 2}),
        ("bloom", {"dropout": 0}, {}),
        ("lfm2", None, {"sft_weight": 1}),
    ],
)
def test_each_loss_follows_a_plain_loop(model_of, monkeypatch, family, lora, settings):
    monkeypatch.setitem(packed.MICRO_BATCH_TOKENS, "cpu", 30)
    monkeypatch.setitem(contract.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    job = write_job(folder := model_of(family), lora, **settings)
    session, model = sessions.fresh(job), sessions.fresh(job, recorded=sessions.EAGER).trainer.model.module
    loss_of = plain_loss(plain.load(folder), **settings)
    steps, expected = sessions.train(session), plain.train(model, encode(folder, ROWS), **TRAIN, loss_of=loss_of)
    for step, wanted in zip(steps, expected, strict=True):
        assert {name: step[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-4)
    loss, terms = loss_of(model, encode(folder, VAL))
    final = session.validations[-1]
    assert {name: final[f"val_{name}"] for name in terms} == pytest.approx(terms, rel=1e-4, abs=1e-4)
    assert final["val_loss"] == pytest.approx(loss.item(), rel=1e-4)
    if not settings:
        assert [steps[0]["loss"], session.state.history[0]["val_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-7)
        assert steps[0]["reward_accuracy"] == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        ({"loss": "ipo"}, {"loss_type": "ipo"}),
    ],
)
def test_trl_has_the_same_losses(llama, ours, theirs):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "train_sampling_strategy": "sequential"}
    options |= {"learning_rate": TRAIN["learning_rate"], "lr_scheduler_type": "constant", "logging_steps": 1}
    options |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    rows = datasets.Dataset.from_list([{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in ROWS])
    config = trl.DPOConfig("trl", **options, **theirs)
    trainer = trl.DPOTrainer(
        plain.load(llama), plain.load(llama), config, train_dataset=rows, processing_class=tiny.tokenizer()
    )
    trainer.train()
    expected = [[each["loss"], each["rewards/margins"]] for each in trainer.state.log_history[:-1]]
    steps = [[step["loss"], step["reward_margin"]] for step in sessions.train(sessions.fresh(write_job(llama, **ours)))]
    torch.testing.assert_close(torch.tensor(steps), torch.tensor(expected), rtol=1e-4, atol=1e-4)


def test_a_prompt_is_computed_once_however_short(llama):
    session, fed = sessions.fresh(write_job(llama)), []
    pair = min(sessions.examples(session.planned), key=lambda example: example.supervised.argmax())
    session.trainer.model.module.get_input_embeddings().register_forward_hook(lambda _, x, __: fed.append(x[0].numel()))
    session.trainer.objective.summed_logprobs([pair])
    assert pair.supervised.argmax() < 16 and fed[0] <= len(pair.tokens) - 1 + len(pair.alternatives[0].targets) - 1


def test_only_the_parts_of_the_start_logprobs_that_are_lost_are_computed_again(llama, monkeypatch):
    monkeypatch.setattr(start_logprobs, "STEPS_PER_PART", 1)
    session, folder = sessions.fresh(write_job(llama)), RunFolder(locate("kept"))

    def fill():
        kept, computed = start_logprobs.StartLogprobs(folder, "id", "train"), []
        kept.fill(session.trainer, 3, session.planned_steps("start"), lambda part, _: computed.append(part))
        return kept.logprobs, computed

    logprobs, computed = fill()
    assert (len(logprobs), computed) == (len(ROWS), [0, 1, 2, 3]) and fill() == (logprobs, [])
    first, _, last = sorted(folder.start_logprobs.iterdir())
    first.write_text(first.read_text().replace("[-", "[-1", 1))
    last.unlink()
    assert fill() == (logprobs, [0, 1, 3])


def test_a_collapse_is_warned_of(llama):
    _, warnings = sessions.finish(write_job(llama, train={"learning_rate": 0.3}))
    assert any("collapsing" in warning for warning in warnings)
    _, warnings = sessions.finish(write_job(llama), "output=gentle")
    assert not any("collapsing" in warning for warning in warnings)


KILLS_ONCE = """
import pathlib, psutil
def size(answer, **_):
    folder, parent = pathlib.Path({folder!r}), psutil.Process().parent()
    if "RayTrainWorker" in parent.cmdline()[0] and list(folder.glob("runs/tiny/checkpoints/step-*")):
        try:
            (folder / "killed").mkdir()
        except FileExistsError:
            return len(answer)
        parent.kill()
    return len(answer)
"""


@pytest.mark.slow
def test_a_killed_job_on_two_workers_ends_as_an_unbroken_one(tmp_path, llama, cluster, store):
    Path("m.py").write_text(KILLS_ONCE.format(folder=str(tmp_path)))
    train = {"epochs": 4, "shuffle": True, "keep": "best", "best_by": "val_reward_margin", "learning_rate": 0.003}
    job, start = write_job(llama, {"dropout": 0.1}, train), f"model.adapter={save_adapter('start', llama)}"
    printed = truetune(
        "train", job, start, "eval.metrics=m.py:size", "cluster.workers=2", f"mlflow.tracking_uri={store}", env=cluster
    )
    assert Path("killed").exists() and "reward_accuracy" in printed.stderr
    unbroken = sessions.fresh(job, start)
    sessions.train(unbroken)
    best = max(unbroken.validations[1:], key=lambda point: point["val_reward_margin"])
    summary = read_json(Path("runs/tiny/summary.json"))
    assert (summary["kept_step"], summary["final_val"]["loss"]) == (best["step"], best["val_loss"])
    messages = [event["data"].get("message", "") for event in logged("runs/tiny", "state_change")]
    assert sum(message.startswith("Log-probabilities at the start") for message in messages) == 2
    [run] = mlflow_runs(Path("runs/tiny"))
    assert {"reward_accuracy", "val_reward_margin", "val_chosen_reward", "val_size"} <= run.data.metrics.keys()
