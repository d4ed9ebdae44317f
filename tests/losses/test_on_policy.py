"""GRPO and on-policy distillation, against plain loops on the very tokens that were sampled."""

import json
import statistics
from pathlib import Path

import mlflow
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests import plain, sessions, tiny
from tests.commands import truetune
from tests.finished import mlflow_runs
from tests.processes import Training
from truetune.errors import BadNumbers, InputError, TruetuneError
from truetune.losses import grpo
from truetune.model.sampling.sampler import ModelSampler

ROWS, VAL = tiny.prompt_rows(8), tiny.prompt_rows(3, "v")
TRAIN = {"batch_size": 4, "learning_rate": 0.003, "shuffle": False, "epochs": 2}
SCHEDULE = {name: value for name, value in TRAIN.items() if name != "shuffle"}
GROUP, ROOM = 4, 6


@pytest.fixture
def sampled(monkeypatch):
    """Gets each call of the sampler, as a list of prompts' and answers' tokens."""
    calls, sample = [], ModelSampler.__call__

    def watched(sampler, prompts, *more):
        answers = sample(sampler, prompts, *more)
        calls.append([(list(each.tokens), answers[n].tokens) for n, each in enumerate(prompts)])
        return answers

    monkeypatch.setattr(ModelSampler, "__call__", watched)
    return calls


def grpo_job(folder, model, rows=ROWS, val=VAL, **more):
    settings = {"rewards": [tiny.write_reward(folder)], "group_size": GROUP, "max_new_tokens": ROOM} | more
    return tiny.write_job(folder, model, rows, val, grpo=settings, train=TRAIN)


def steps_with_samples(session, sampled):
    """Each training step's metrics, and its sequences as the plain loop takes them."""
    for step in session.steps():
        session.forward_backward(step)
        sequences = [(prompt + answer, len(prompt)) for prompt, answer in sampled[-1]]  # before a validation samples
        yield session.optim_step(), sequences


def reward_of(tokenizer, tokens, start):
    number = int(tokenizer.decode(tokens[:start]).split()[0][1:])
    answer = tokenizer.decode(tokens[start:]).removesuffix(tiny.EOS)
    return sum(answer.encode()) % 5 * bool(number % 3)


def plain_grpo(tokenizer, temperature):
    def loss_of(model, batch):
        [sequences] = batch
        rewards = torch.tensor([float(reward_of(tokenizer, *each)) for each in sequences]).view(-1, GROUP)
        gains = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        lengths = torch.tensor([len(tokens) - start for tokens, start in sequences])
        every = (plain.supervised_logits(model, sequences) / temperature).log_softmax(-1)
        targets = torch.tensor([token for tokens, start in sequences for token in tokens[start:]])
        logprobs = every[range(len(targets)), targets]
        terms = {
            "reward": rewards.mean(),
            "rewards/varied": rewards.mean(),
            "flat_groups": (rewards.std(1) == 0).double().mean(),
            "answer_length": lengths.double().mean(),
            "cut_off": torch.tensor([tokens[-1] != 0 for tokens, _ in sequences]).double().mean(),
            "entropy": -(every.exp() * every).sum(-1).mean(),
            "ce_loss": -logprobs.mean(),
        }
        loss = -(gains.repeat_interleave(lengths) * (logprobs - logprobs.detach()).exp()).mean()
        return loss, {name: term.item() for name, term in terms.items()}

    return loss_of


def assert_follows(session, sampled, reference, loss_of):
    actual, sequences = zip(*steps_with_samples(session, sampled), strict=True)
    expected = plain.train(reference, list(sequences), **SCHEDULE | {"batch_size": 1, "epochs": 1}, loss_of=loss_of)
    for ours, theirs in zip(actual, expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-4, rel=1e-4)
        assert ours["logprob_gap"] < 1e-4
    return actual


@pytest.fixture
def stopping(tmp_path):
    """A model whose answers often end, and so differ in length and repeat."""
    model = plain.load(tiny.save_model(tmp_path / "model", "phi"))
    with torch.no_grad():
        model.lm_head.bias[0] = 6.3
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(("family", "temperature"), [("stopping", 1), ("gemma2", 0.7), ("bloom", 1.5), ("lfm2", 1)])
def test_grpo_follows_the_plain_loop(request, tmp_path, model_of, sampled, family, temperature):
    model = request.getfixturevalue(family) if family == "stopping" else model_of(family)
    session = sessions.fresh(grpo_job(tmp_path, model, temperature=temperature))
    steps = assert_follows(
        session, sampled, plain.load(model), plain_grpo(AutoTokenizer.from_pretrained(model), temperature)
    )
    assert all(0 < step["flat_groups"] < 1 and step["grad_norm"] > 0 for step in steps)
    if family == "stopping":
        assert len({len(answer) for _, answer in sampled[1]}) > 2
        assert any(
            len({tuple(a) for _, a in call[n : n + GROUP]}) < GROUP for call in sampled[1:3] for n in (0, 4, 8, 12)
        )


def test_grpos_gradient_is_the_plain_one_element_by_element(tmp_path, stopping, sampled):
    session, reference = sessions.fresh(grpo_job(tmp_path, stopping), "train.max_grad_norm=0"), plain.load(stopping)
    _, sequences = next(steps_with_samples(session, sampled))
    plain_grpo(AutoTokenizer.from_pretrained(stopping), 1)(reference, [sequences])[0].backward()
    for name, weight in reference.named_parameters():  # after one step, Adam's mean is a tenth of the gradient
        torch.testing.assert_close(
            10 * session.trainer.optimizer.state[name]["exp_avg"], weight.grad, atol=1e-5, rtol=1e-4
        )


@pytest.mark.parametrize(("student", "vocabulary"), [("llama", 320), ("bloom", 320), ("llama", 400)])
def test_on_policy_distillation_follows_the_plain_loop(tmp_path, model_of, gemma, sampled, student, vocabulary):
    model, teacher = model_of(student, vocab_size=vocabulary), plain.load(gemma)
    distill = {"teacher": {"name": str(gemma)}, "on_policy": True, "max_new_tokens": ROOM}
    session = sessions.fresh(
        tiny.write_job(tmp_path, model, tiny.rows(4) + ROWS[4:], VAL, distill=distill, train=TRAIN)
    )

    def loss_of(model, batch):
        taught = plain.supervised_logits(teacher, batch[0]).detach().log_softmax(-1)
        ours = plain.supervised_logits(model, batch[0])[:, :320].log_softmax(-1)
        loss = torch.nn.functional.kl_div(taught, ours, log_target=True, reduction="batchmean")
        return loss, {"teacher_agreement": (ours.argmax(-1) == taught.argmax(-1)).double().mean().item()}

    assert_follows(session, sampled, reference := plain.load(model), loss_of)
    last = [(prompt + answer, len(prompt)) for prompt, answer in sampled[-1]]
    assert session.state.history[-2]["val_loss"] == pytest.approx(loss_of(reference, [last])[0].item(), abs=1e-4)


def test_a_prompt_is_fed_once_to_sample_and_once_to_learn_and_a_flat_group_only_to_sample(tmp_path, llama):
    rows = [each | {"prompt": "t1 the cat:"} for each in ROWS[:2]]  # far shorter than a prefix that is shared anyway
    session, fed = sessions.fresh(grpo_job(tmp_path, llama, rows, max_new_tokens=1), "train.batch_size=1"), []
    session.trainer.model.module.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: fed.append((inputs[0].numel(), torch.is_grad_enabled()))
    )
    flat, varied = list(session.planned_steps("train"))[:2]
    once = len(flat.packs[0].examples[0].tokens) - 1 + GROUP - 1  # each answer keeps the prompt's last token
    before = sessions.weights(session)
    assert session.trainer.step(flat).grad_norm == 0
    assert fed == [(once, False)]
    assert sessions.weights(session).equal(before)
    session.trainer.step(varied)
    assert fed[1:] == [(once, False), (pytest.approx(once - 1, abs=1), True)]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainer_is_the_model_that_sampled_whatever_its_dropout(tmp_path, model_of, checkpointing):
    job, calls = grpo_job(tmp_path, model_of("gpt2", resid_pdrop=0.3, attn_pdrop=0.3)), []
    session = sessions.fresh(job, "lora.dropout=0.5", f"train.activation_checkpointing={checkpointing}")
    assert any("lora.dropout is not used" in warning for warning in session.planned.data.warnings)
    layer = session.trainer.model.module.transformer.h[0]
    layer.ln_1.register_forward_hook(lambda *_: calls.append(torch._C._current_graph_task_id() >= 0))
    assert max(step["logprob_gap"] for step in sessions.train(session)) < 1e-4
    assert any(calls) == checkpointing  # a call within the backward pass


def test_a_validations_loss_is_minus_its_reward_and_its_draws_stay_the_same(tmp_path, llama, sampled):
    session, tokenizer = (
        sessions.fresh(grpo_job(tmp_path, llama), "train.learning_rate=0"),
        AutoTokenizer.from_pretrained(llama),
    )
    sessions.train(session)
    first, *_, last = (point for point in session.state.history if "val_loss" in point)
    assert sampled[0] == sampled[-1]
    assert sampled[1] != sampled[4]  # the same prompts, an epoch later
    rewards = [reward_of(tokenizer, prompt + answer, len(prompt)) for prompt, answer in sampled[0]]
    assert first["val_reward"] == -last["val_loss"] == pytest.approx(statistics.mean(rewards))
    assert session.validations[-1]["val_reward"] == first["val_reward"] and "val_loss" not in session.validations[-1]
    assert {f"val_{name}" for name in session.planned.job.method.metrics} <= last.keys()


def test_a_scorer_gets_the_rows_texts_and_rewards_add_up(tmp_path, llama):
    source = "import json\ndef seen(**given):\n    print(json.dumps(given), file=open('seen', 'a'))\n    return 2\n"
    (tmp_path / "seen.py").write_text(source)
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    rows = [ROWS[1], tiny.row("p", metadata={"k": [1]}), tiny.chat_row("c", *turns), ROWS[2] | {"prompt": turns[:3]}]
    job = grpo_job(tmp_path, llama, rows, None, rewards=["seen.py:seen", "valid_json"])
    [step] = sessions.train(sessions.fresh(job, "train.epochs=1", "model.chat_template=plain"))
    seen = {
        (x["prompt"], x["reference"], json.dumps(x["metadata"])) for x in map(json.loads, (tmp_path / "seen").open())
    }
    assert seen == {
        (ROWS[1]["prompt"], None, '{"n": 1}'),
        ("the cat", " sees a dog", '{"k": [1]}'),
        ("c", "d", "{}"),
        ("c", None, '{"n": 2}'),
    }
    assert step["reward"] == step["rewards/seen"] + step["rewards/valid_json"] >= 2


def test_a_prompt_alone_has_the_tokens_that_it_would_have_before_an_answer(tmp_path, llama):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    settings = "model.chat_template=chatml", "model.new_tokens=[<|im_start|>, <|im_end|>]"
    answered = sessions.examples(
        sessions.plan(tiny.write_job(tmp_path, llama, [tiny.chat_row("c", *turns)]), *settings)
    )[0]
    alone = sessions.examples(sessions.plan(grpo_job(tmp_path, llama, [ROWS[0] | {"prompt": turns[:3]}]), *settings))[0]
    assert alone.tokens[:-1].tolist() == answered.tokens[: len(alone.tokens) - 1].tolist()
    assert answered.supervised[len(alone.tokens) - 2 :][:3].tolist() == [False, True, True]


def test_answers_end_at_the_models_context(tmp_path, model_of, sampled):
    sessions.train(
        sessions.fresh(grpo_job(tmp_path, model_of("gpt2", n_positions=32), max_new_tokens=99), "train.max_steps=1")
    )
    assert max(len(prompt + answer) for call in sampled for prompt, answer in call) == 33


def test_groups_that_are_flat_from_the_start_fail_the_run_also_after_a_resume(tmp_path, llama, monkeypatch, capsys):
    monkeypatch.setattr(grpo, "FLAT_STEPS", 2)
    monkeypatch.setattr(grpo, "FLAT_GROUPS", 12)
    job = grpo_job(tmp_path, llama, tiny.rows(8), tiny.rows(2, "v"), rewards=["exact_match"])
    first = sessions.fresh(job)
    sessions.train(first, 2)
    sessions.save_copy(first, "stopped")
    first.finish()
    assert "Warning: The model is unchanged" in capsys.readouterr().err
    second = sessions.begin(job, "output=stopped")
    assert second.state.step == 2
    with pytest.raises(TruetuneError, match=r"grpo.rewards: in each of the first 3 steps, every answer"):
        sessions.train(second)
    assert second.state.step == 3


def test_groups_that_turn_flat_end_the_run_with_its_model(tmp_path, llama, monkeypatch, capsys):
    monkeypatch.setattr(grpo, "FLAT_STEPS", 2)
    monkeypatch.setattr(grpo, "FLAT_GROUPS", 1)
    rows = [each | {"metadata": {"n": int(n == 1)}} for n, each in enumerate(ROWS)]
    session = sessions.fresh(grpo_job(tmp_path, llama, rows), "train.batch_size=1")
    assert [step["flat_groups"] for step in sessions.train(session)] == [1, 0, 1, 1]
    assert [point["step"] for point in session.state.history] == [0, 4, 4]
    assert session.finish()["stopped_early"]
    assert "Warning: Training ended at step 4: for 2 steps" in capsys.readouterr().err


def test_a_model_of_nan_is_not_taken_for_flat_groups(tmp_path, llama):
    session = sessions.fresh(grpo_job(tmp_path, llama))
    session.trainer.model.module.model.norm.weight.data[0] = torch.nan
    with pytest.raises(BadNumbers, match="probabilities are NaN in an answer to the row"):
        session.trainer.step(next(session.planned_steps("train")))


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (ROWS, ["grpo=null"], "train.jsonl line 1: the row is a prompt alone, and there is no target"),
        (ROWS, ["grpo.rewards=f1"], 'grpo.rewards: f1 compares an answer with a reference, but the row "t0" is a'),
        ([tiny.text_row("x", "a cat")], [], "train.jsonl line 1: the row is plain text, which has no prompt"),
        ([tiny.row("a", target="1"), tiny.row("b")], ["grpo.rewards=number"], 'the reference of the row "b" is'),
        (ROWS, ["grpo.group_size=1"], "grpo.group_size is .1., but it must be greater than or equal to 2"),
        (ROWS, ["grpo={}"], "grpo.rewards is missing"),
        (ROWS, ["preference={}"], "The sections preference and grpo each choose the loss"),
        (ROWS, ["grpo=null", "distill={teacher: {name: x}, top_k: 4, on_policy: true}"], "no distill.top_k"),
        ([ROWS[0] | {"prompt": [{"role": "assistant", "content": "a"}]}], [], "must end with the user's message"),
        (ROWS, ["data.max_seq_len=4"], "over data.max_seq_len"),
        ([VAL[0] | {"id": "other"}], [], "the prompt is also in"),
    ],
)
def test_what_cant_work_is_refused_before_any_weights_load(tmp_path, llama, rows, overrides, message):
    with pytest.raises(InputError, match=message):
        sessions.plan(grpo_job(tmp_path, llama, rows), *overrides)


def test_check_shows_the_prompts_and_the_sampling(cli, tmp_path, llama):
    outcome = cli("check", grpo_job(tmp_path, llama), "data.train.repeat=2")
    assert outcome.returncode == 0, outcome.stderr
    assert f"{ROWS[0]['prompt']}⟦the model's own answer⟧" in outcome.stdout
    assert "sampled answers    4 to each prompt, of up to 6 tokens\n  rewards            varied" in outcome.stdout


def test_eval_scores_prompts_alone_and_gives_them_no_loss(cli, tmp_path, llama):
    tiny.write_manifest(data := tmp_path / "prompts.jsonl", ROWS)
    assert "a prompt alone, which has no loss" in cli("eval", llama, "--data", data).refusal()
    flags = "--data", data, "--metric", tiny.write_reward(tmp_path), "--max-new-tokens=3"
    assert "loss" not in cli("eval", llama, llama, *flags).stdout
    [found] = json.loads(cli("eval", llama, *flags, "--json").stdout)["models"]
    model, tokenizer = plain.load(llama), AutoTokenizer.from_pretrained(llama)
    prompts = [tokenizer.encode(each["prompt"]) for each in ROWS]
    rewards = [reward_of(tokenizer, each + plain.generate(model, each, 3, [0]), len(each)) for each in prompts]
    assert (found["loss"], found["varied"]) == (None, pytest.approx(statistics.mean(rewards)))


def test_eval_has_the_room_of_the_rollouts_and_qlora_ships_its_own_base(tmp_path, llama):
    job = grpo_job(tmp_path, llama, tiny.rows(8), [tiny.row("v", target="1")], max_new_tokens=17)
    run, _ = sessions.finish(job, "eval.metrics=f1", "lora={}", "model.quantize=nf4", "train.max_steps=1")
    assert json.loads(next(run.glob("answers/*")).read_bytes())["eval"]["max_new_tokens"] == 17
    assert json.loads((run / "summary.json").read_bytes())["merged_into"] == "dequantised"
    assert "| | reward |" in (run / "model/README.md").read_text()


def test_a_metric_that_is_named_reward_doesnt_make_a_run_look_like_grpo(tmp_path, llama):
    Path("mine.py").write_text("def reward(**_): return 1")
    run, _ = sessions.finish(
        tiny.write_job(tmp_path, llama, tiny.rows(4), eval={"metrics": "mine.py:reward", "rows": 1})
    )
    assert "| | loss |" in (run / "model/README.md").read_text()


KILLS_ONCE = """
import os, pathlib
def kills(**_):
    folder = pathlib.Path("{folder}")
    if not (folder / "killed").exists() and any(folder.glob("runs/tiny/checkpoints/step-*")):
        (folder / "killed").touch()
        os.kill(os.getppid(), 9)  # its worker
    if any(b'"step":4' in log.read_bytes() for log in folder.glob("runs/tiny/logs/*/worker-0.jsonl")):
        raise ValueError("a bug")
    return 0
"""


@pytest.mark.slow
def test_a_job_that_is_killed_and_whose_reward_is_corrected_ends_as_an_unbroken_one(
    tmp_path, llama, cluster, store, cli
):
    (tmp_path / "kills.py").write_text(KILLS_ONCE.format(folder=tmp_path))
    job, run = (
        grpo_job(tmp_path, llama, rewards=[tiny.write_reward(tmp_path), "kills.py:kills"]),
        tmp_path / "runs/tiny",
    )
    settings = "train.checkpoint_every=1", "train.epochs=3", f"mlflow.tracking_uri={store}"
    failed = truetune("train", job, "cluster.workers=2", *settings, env=cluster, expect=2)
    assert "raised ValueError at line 9 (a bug). Correct it. Then run the same command again" in failed.stderr
    (tmp_path / "kills.py").write_text((tmp_path / "kills.py").read_text().replace("raise ", ""))
    printed = truetune("train", job, "cluster.workers=1", *settings, env=cluster)
    assert "Resuming after step 4." in printed.stderr
    [corrected] = json.loads((run / "run.json").read_text())["corrected_scorers"]
    assert corrected["key"] == "grpo.rewards.kills" and corrected["failed"] != corrected["corrected"]
    assert (tmp_path / "killed").exists()
    assert "step 6/6: reward " in printed.stderr
    assert "rewards/varied" in printed.stdout and "perplexity" not in printed.stdout

    unbroken = sessions.fresh(job, *settings)
    steps, trained = sessions.train(unbroken), load_file(run / "model/model.safetensors")
    assert all(weight.equal(trained[name]) for name, weight in unbroken.trainer.model.trained.items())
    client, [tracked] = mlflow.MlflowClient(store), mlflow_runs(run)
    for name in "reward", "rewards/varied", "answer_length", "cut_off", "entropy", "flat_groups":
        points = sorted(client.get_metric_history(tracked.info.run_id, name), key=lambda point: point.step)
        assert [point.value for point in points] == [step[name] for step in steps]
    assert not {"val_loss", "val_accuracy"} & tracked.data.metrics.keys()
    assert "val_loss" not in cli("runs").stdout and "val_reward" in cli("runs").stdout
    table = json.loads(Path(client.download_artifacts(tracked.info.run_id, "rollouts.json")).read_bytes())
    assert table["columns"][:6] == ["step", "prompt", "answer", "reference", "reward", "advantage"]
    assert [row[0] for row in table["data"]] == sorted([*range(1, 7)] * GROUP)
    assert "validation reward" in tracked.data.tags["mlflow.note.content"]

    assert cli("verify", run).returncode == 0
    (tmp_path / "kills.py").write_text("def kills(**_): return 1")
    assert cli("verify", run).returncode == 1
    assert "grpo.rewards.kills was" in cli("train", job, *settings).refusal()


@pytest.mark.slow
def test_sigterm_saves_and_stops_a_run_whose_reward_hangs(tmp_path, llama, cluster):
    hangs = KILLS_ONCE.format(folder=tmp_path).replace("os.kill(os.getppid(), 9)", "os.system('sleep 9999')")
    (tmp_path / "kills.py").write_text(hangs)
    job = grpo_job(tmp_path, llama, rewards=[tiny.write_reward(tmp_path), "kills.py:kills"])
    settings = "train.checkpoint_every=1", "train.epochs=9", "cluster.workers=2", "scoring.timeout_seconds=9999"
    with Training(job, tmp_path / "runs/tiny", *settings, cluster=cluster) as training:
        training.wait_until((tmp_path / "killed").exists, "the reward to hang")
        training.process.terminate()
        assert "which is saved" in training.end(1).stderr
