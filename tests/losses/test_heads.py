"""Classifiers and reward models, against a plain loop on transformers' own classes, and through the commands."""

import json
import re
from pathlib import Path

import mlflow
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests import plain, sessions, tiny
from tests.finished import read_json
from tests.tiny import LABELS, labelled_rows
from truetune.errors import InputError
from truetune.job.hashes import hash_file
from truetune.model.forward import packed

TRAIN = {"batch_size": 4, "epochs": 2, "learning_rate": 1e-3, "lr_scheduler": "constant", "warmup_steps": 0}


def write_job(model, objective, lora=None, **more):
    make = labelled_rows if objective == "classify" else tiny.preference_rows
    sections = {objective: {}, "lora": lora, "train": TRAIN | {"shuffle": False}} | more
    return tiny.write_job(Path(), model, make(10), make(6, "v"), **sections)


def outputs(model, texts, stop=()):
    """The head's outputs on each text's last token, by transformers' own forward pass."""
    return torch.cat([model(torch.tensor([[*each, *stop]])).logits for each in texts])


def label_loss(model, rows):
    logits = outputs(model, [tiny.tokenizer().encode(row["prompt"]) for row in rows])
    targets = torch.tensor([LABELS.index(row["target"].strip()) for row in rows])
    return F.cross_entropy(logits, targets), {"accuracy": (logits.argmax(-1) == targets).float().mean().item()}


def pair_scores(model, rows):
    encode = tiny.tokenizer().encode
    texts = [encode(row["prompt"]) + encode(row[side]) for row in rows for side in ("chosen", "rejected")]
    return outputs(model, texts, stop=[0]).view(-1, 2)


def pair_loss(model, rows):
    chosen, rejected = pair_scores(model, rows).T
    return -F.logsigmoid(chosen - rejected).mean(), {"reward_margin": (chosen - rejected).mean().item()}


LOSSES = {"classify": (label_loss, labelled_rows), "reward_model": (pair_loss, tiny.preference_rows)}


def load(folder, **options):
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True, **options)
    assert options or not any(report.values()), report
    return model


@pytest.mark.parametrize("objective", LOSSES)
@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_each_loss_follows_a_plain_loop(model_of, monkeypatch, family, objective):
    monkeypatch.setitem(packed.MICRO_BATCH_TOKENS, "cpu", 20)
    session = sessions.fresh(write_job(folder := model_of(family), objective))
    assert session.environment["path"] == ("plain" if family == "bloom" else "fast"), session.environment
    head, (loss_of, make) = session.trainer.model.module.score.weight, LOSSES[objective]
    model = load(folder, num_labels=len(head), attn_implementation="eager")
    model.score.weight.data.copy_(head)
    for ours, theirs in zip(
        sessions.train(session), plain.train(model, make(10), **TRAIN, loss_of=loss_of), strict=True
    ):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)


def test_a_labels_first_weights_are_those_that_would_write_its_words(model_of):
    head = sessions.fresh(write_job(folder := model_of("qwen2"), "classify")).trainer.model.module.score.weight
    own = plain.load(folder).lm_head.weight
    rows = torch.stack([own[tiny.tokenizer().encode(text)].mean(0) for text in (" blue", " cat", " red hill")])
    assert torch.nn.functional.cosine_similarity(head, rows - rows.mean(0)).min() > 0.9999


def test_a_reward_model_agrees_with_trl(llama):
    pytest.importorskip("trl")
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    session = sessions.fresh(write_job(llama, "reward_model"))
    model, rows = load(llama, num_labels=1), tiny.preference_rows(10)
    model.score.weight.data.zero_()
    tokenizer = AutoTokenizer.from_pretrained(llama, pad_token="~")
    settings = {
        "per_device_train_batch_size": 4,
        "max_steps": 3,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
    }
    settings |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none", "save_strategy": "no"}
    config = RewardConfig("trl", **settings, train_sampling_strategy="sequential", gradient_checkpointing=False)
    data = Dataset.from_list([{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in rows])
    (trainer := RewardTrainer(model, config, train_dataset=data, processing_class=tokenizer)).train()
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert [step["loss"] for step in sessions.train(session, 3)] == pytest.approx(theirs, abs=1e-4)


def served(cli, run, store):
    assert (outcome := cli("sync", run, "--mlflow", store)).returncode == 0, outcome.stderr
    client = mlflow.MlflowClient(store)
    [output] = client.get_run(read_json(run / "summary.json")["mlflow_run_id"]).outputs.model_outputs
    return mlflow.pyfunc.load_model(client.get_logged_model(output.model_id).artifact_location)


def run_card(folder, capsys, **texts):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    for name, text in texts.items():
        code = code.replace(f"Your {name}", text)
    capsys.readouterr()
    exec(code.replace('"."', repr(str(folder))), {})
    return capsys.readouterr().out.split()


def test_a_classifier_gives_the_same_labels_everywhere(cli, model_of, store, capsys):
    job, val = write_job(model_of("qwen2"), "classify", lora={}), labelled_rows(6, "v")
    assert 'labels             3: ["blue", "cat", "red_hill"]' in cli("check", job).stdout
    run, _ = sessions.finish(job, "train.best_by=val_macro_f1")
    model, summary = load(run / "model"), read_json(run / "summary.json")
    assert model.config.id2label == dict(enumerate(LABELS))
    probabilities, given = outputs(model, [tiny.tokenizer().encode(row["prompt"]) for row in val]).softmax(-1).max(-1)
    right = [LABELS.index(row["target"].strip()) for row in val]
    hits, bins = (given == torch.tensor(right)).float(), (probabilities * 10).long()
    expected = {"loss": label_loss(model, val)[0].item(), "exact_match": hits.mean().item()}
    expected["macro_f1"] = f1_score(right, given, average="macro")
    expected["calibration_error"] = sum((hits - probabilities)[bins == x].sum().abs().item() for x in bins.unique()) / 6
    [figures] = (found := json.loads(cli("eval", run, "--data=val.jsonl", "--json").stdout))["models"]
    for each in (figures, summary["final_val"]):
        assert {name: each[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert all(each["low"] < each["high"] for each in found["intervals"]) and len(found["intervals"]) == 3
    assert summary["eval"]["metrics"].keys() == expected.keys() - {"loss"}

    prompt, label, probability = val[0]["prompt"], LABELS[given[0]], pytest.approx(probabilities[0].item(), abs=1e-4)
    for named in (run, run / "adapter"):
        outcome = cli("generate", named, prompt)
        assert (outcome.stdout, float(outcome.stderr.split()[-1])) == (f"{label}\n", probability)
    for output in ("model", "adapter"):
        said, number = run_card(run / output, capsys, prompt=prompt)
        assert (said, float(number)) == (label, probability)
    assert served(cli, run, store).predict([prompt]) == [{"label": label, "score": probability}]
    assert len(json.loads(cli("audit", run, "--json", "--top=3").stdout)["rows"]) == 3
    assert cli("report", run).returncode == 0 and "macro_f1" in (run / "report.html").read_text()
    assert "only a model that writes text" in cli("export", run, "--gguf=a.gguf").refusal()
    assert "blame follows the gradients of written answers" in cli("blame", run, "--prompt=a").refusal()
    for start in (f"model.adapter={run}", f"model.name={run}/model"):
        assert sessions.fresh(job, start).evaluate()["val_loss"] == pytest.approx(expected["loss"], abs=1e-4)


@pytest.mark.parametrize("lora", [None, {}])
def test_a_reward_model_gives_the_same_scores_everywhere(cli, model_of, store, capsys, lora):
    run, _ = sessions.finish(write_job(folder := model_of("qwen2"), "reward_model", lora))
    val = tiny.preference_rows(6, "v")
    model = load(run / "model")
    scores, loss = pair_scores(model, val).tolist(), pair_loss(model, val)[0].item()
    [figures] = json.loads(cli("eval", run, "--data=val.jsonl", "--json").stdout)["models"]
    expected = {"loss": loss, "reward_accuracy": sum(one > other for one, other in scores) / 6}
    for each in (figures, read_json(run / "summary.json")["final_val"]):
        assert {name: each[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    prompt, answer, score = val[0]["prompt"], val[0]["chosen"], pytest.approx(scores[0][0], abs=1e-5)
    assert float(cli("generate", run, prompt, "--answer", answer).stdout) == score
    assert float(cli("generate", run, prompt + answer).stdout) == score
    if lora is None:
        return
    assert float(run_card(run / "adapter", capsys, prompt=prompt, answer=answer)[0]) == score
    assert served(cli, run, store).predict([prompt + answer]) == [{"score": score}]
    assert cli("report", run).returncode == cli("audit", run).returncode == 0

    grpo = {"rewards": [str(run)], "group_size": 3, "max_new_tokens": 4}
    job = tiny.write_job(Path(), folder, tiny.prompt_rows(4), grpo=grpo, lora={}, output="policy")
    session = sessions.begin(job)
    shown = next(report.answers for report in sessions.reports(session) if report.answers)
    for row in (row for row in shown if row["answer"].isascii()):
        [[expected]] = outputs(
            model, [tiny.tokenizer().encode(row["prompt"]) + tiny.tokenizer().encode(row["answer"])], [0]
        )
        assert row["reward"] == pytest.approx(expected.item(), abs=1e-4)
    assert len({row["reward"] for row in shown}) == 3
    session.close()
    (run / "model/config.json").write_text(json.dumps(read_json(run / "model/config.json") | {"rms_norm_eps": 1e-3}))
    with pytest.raises(InputError, match=r"grpo\.rewards\.reward_model was"):
        sessions.begin(job)


@pytest.mark.parametrize("objective", LOSSES)
def test_a_resume_and_a_reused_run_give_the_bytes_of_an_unbroken_one_and_4_bits_work(llama, objective):
    job = write_job(llama, objective, lora={})
    whole, _ = sessions.finish(job, "output=whole")
    with sessions.begin(job, "output=broken") as session:
        sessions.train(session, 2)
        session.save()
    resumed, _ = sessions.finish(job, "output=broken")
    reusing, _ = sessions.finish(job, "output=reusing", from_run="whole")
    assert read_json(reusing / "summary.json")["reused_steps"] == 6
    assert len({hash_file(run / "model/model.safetensors") for run in (whole, resumed, reusing)}) == 1
    quantised, _ = sessions.finish(job, "output=quantised", "model.quantize=nf4")
    loss = LOSSES[objective][0](load(quantised / "model"), LOSSES[objective][1](6, "v"))[0].item()
    assert loss == pytest.approx(read_json(quantised / "summary.json")["shipped_val"]["loss"], abs=1e-3)


def test_what_a_head_cannot_take_is_refused(llama):
    with pytest.raises(InputError, match="differ only in case"):
        sessions.plan(tiny.write_job(Path(), llama, [*labelled_rows(6), tiny.row("a", "a", "Cat")], classify={}))
    job = tiny.write_job(Path(), llama, labelled_rows(6), [tiny.row("v", "a", " cats")], classify={})
    with pytest.raises(InputError, match=r'val.jsonl line 1: the label "cats" is none of the 3 .* Did you mean "cat"'):
        sessions.plan(job)
    for override, message in [("model.new_tokens=[<a>]", "can't go with classify"), ("export.gguf=f16", "GGUF")]:
        with pytest.raises(InputError, match=message):
            sessions.plan(job, override)
    with pytest.raises(InputError, match='every target is "cat"'):
        sessions.plan(tiny.write_job(Path(), llama, [tiny.row("a", "a", " cat")], classify={}))
    with pytest.raises(InputError, match="is no reward model"):
        sessions.plan(tiny.write_job(Path(), llama, tiny.prompt_rows(4), grpo={"rewards": [str(llama)]}))
