"""GRPO over tools and turns: against TRL's loss on the very tokens that were sampled, and what a run stores."""

import copy
import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests import agents, plain, sessions, tiny
from tests.commands import truetune
from tests.vllm_server import PROGRAM, vllm_server
from truetune.errors import InputError, TruetuneError
from truetune.evaluation.task import Task
from truetune.job.hashes import hash_file

HERE = Path()
TRL_NAMES = {"kl": "beta", "clip": "epsilon", "clip_high": "epsilon_high", "ratio": "importance_sampling_level"}


@pytest.fixture
def episodes(monkeypatch):
    """Gets each step's episodes, in order, as their prompt's tokens, their `Answer` and their scored row."""
    steps, score = [], Task.scored_examples

    def watched(task, prompts, answers):
        rows = score(task, prompts, answers)
        groups = zip(prompts, answers, rows, strict=True)
        steps.append([(p.tokens[:-1].tolist(), *pair) for p, *some in groups for pair in zip(*some, strict=True)])
        return rows

    monkeypatch.setattr(Task, "scored_examples", watched)
    return steps


@pytest.fixture(scope="module")
def served(agent):
    with vllm_server(agent) as server:
        yield server


@pytest.fixture
def server(served):
    served.start()
    return served


def steps_of(session, episodes):
    for step in session.steps():
        session.forward_backward(step)
        sampled = episodes[-1]  # before a validation samples
        yield session.optim_step(), sampled


def trl_follower(model, folder, settings, corrects=False):
    """Returns a function that takes a step on some episodes with TRL's loss, and returns each update's figures."""
    pytest.importorskip("trl")
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    named = {theirs: settings[ours] for ours, theirs in TRL_NAMES.items() if ours in settings}
    config = GRPOConfig("trl", **named, temperature=0.8, use_cpu=True, bf16=False, report_to="none")
    tokenizer, rows = AutoTokenizer.from_pretrained(folder, pad_token="~"), Dataset.from_list([{"prompt": "a"}])
    trainer = GRPOTrainer(plain.load(folder), lambda **_: [], config, rows, processing_class=tokenizer)
    trainer.model.eval()

    def logprobs(of, tokens, mask, kept, **_):
        logits = of(tokens, mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits[:, -kept - 1 : -1] / 0.8
        found = logits.log_softmax(-1).gather(-1, tokens[:, -kept:, None])[..., 0]
        return found, torch.zeros_like(found), None

    trainer._get_per_token_logps_and_entropies = logprobs
    trainer.use_vllm, start, weights = (
        corrects,
        copy.deepcopy(model),
        [x for x in model.parameters() if x.requires_grad],
    )
    optimizer = torch.optim.AdamW(weights, agents.TRAIN["learning_rate"], weight_decay=0)

    def padded(lists, side="right"):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, padding_side=side)

    def step(sampled):
        prompts, answers, rows = zip(*sampled, strict=True)
        scale = settings.get("reward_weights", [1, 1])
        rewards = torch.tensor([sum(map(float.__mul__, map(float, x["scores"].values()), scale)) for x in rows])
        gains = rewards.view(-1, 3) - rewards.view(-1, 3).mean(1, keepdim=True)
        gains /= 1 if "advantage" in settings else gains.std(1, keepdim=True) + 1e-4
        kept = [(x.tokens[-1] == 0 and not x.episode.is_cut_off) or "skip_cut_off" not in settings for x in answers]
        inputs = {"prompt_ids": padded(prompts, "left"), "prompt_mask": padded([[1] * len(x) for x in prompts], "left")}
        inputs |= {"completion_ids": padded(x.tokens for x in answers), "advantages": gains.flatten()}
        inputs |= {"completion_mask": padded([1] * len(x.tokens) for x in answers)}
        inputs |= {"tool_mask": padded(x.is_sampled * 1 for x in answers) * torch.tensor(kept)[:, None]}
        inputs["num_items_in_batch"] = inputs["tool_mask"].sum().float()
        inputs["sampling_per_token_logps"] = torch.zeros(inputs["tool_mask"].shape).masked_scatter(
            padded(x.is_sampled for x in answers), torch.tensor([v for x in answers for v in x.logprobs])
        )
        whole = [torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask")]
        for name, of in {"old": model, "ref": start}.items():
            with torch.no_grad():
                inputs[f"{name}_per_token_logps"] = logprobs(of, *whole, inputs["tool_mask"].shape[1])[0]
        for _ in range(settings.get("updates", 1)):
            optimizer.zero_grad()
            (loss := trainer._compute_loss(model, inputs)).backward()
            yield {"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(weights, 1).item()}
            optimizer.step()

    return lambda sampled: [*step(sampled)]


def assert_follows_trl(job, agent, settings, episodes, *overrides):
    overrides = ["train.lr_scheduler=constant", "train.warmup_steps=0", "train.max_steps=3", *overrides]
    model = sessions.fresh(job, *overrides, recorded=sessions.EAGER).trainer.model.module.eval()
    theirs = trl_follower(model, agent, settings, corrects=len(overrides) > 3)
    steps = []
    for ours, sampled in steps_of(sessions.fresh(job, *overrides), episodes):
        expected, *_ = theirs(sampled)
        assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=1e-4, rel=1e-3)
        steps.append(ours)
    return steps


@pytest.mark.parametrize(
    ("settings", "lora"),
    [
        ({"env": "agent.py:again", "skip_cut_off": True}, None),
        ({"kl": 0.5, "updates": 3, "clip": 0.01, "clip_high": 0.02}, {"dropout": 0}),
        ({"ratio": "sequence", "updates": 2, "clip": 0.003, "kl": 0.1}, None),
        ({"advantage": "centred", "rewards": ["agent.py:varied", "valid_json"], "reward_weights": [0.3, 2.0]}, None),
    ],
)
def test_each_loss_is_trls_on_the_same_episodes(agent, episodes, settings, lora):
    steps = assert_follows_trl(agents.write_job(HERE, agent, lora=lora, **settings), agent, settings, episodes)
    assert all(step["logprob_gap"] < 1e-4 and step["turns"] > 1 for step in steps)  # so the kept cache is right
    for key, metric in {"kl": "kl", "updates": "clipped", "skip_cut_off": "cut_off"}.items():
        assert key not in settings or steps[-1][metric] > 0


def test_an_episode_reads_as_the_template_writes_it_and_only_the_models_tokens_count(agent, episodes):
    job = agents.write_job(HERE, agent, env="agent.py:again", max_new_tokens=300, temperature=0.5)
    metrics, sampled = next(steps_of(sessions.fresh(job), episodes))
    tokenizer, results = AutoTokenizer.from_pretrained(agent), []
    for _, answer, row in sampled:
        replies = [each for each in row["turns"] if each["role"] != "assistant"]
        read = [token for token, own in zip(answer.tokens, answer.is_sampled, strict=True) if not own]
        assert tokenizer.decode(read) == "".join(
            f"\n\n### {each['role'].capitalize()}:\n{each['content']}\n\n### Assistant:\n" for each in replies
        )
        assert len(row["turns"]) - len(replies) <= 3
        results += [each["content"] for each in replies]
    assert {"Error: ValueError: not three", "go on 2"} <= {*results} and {"2", "4", "8"} & {*results}
    assert metrics["failed_calls"] == pytest.approx(sum(x.startswith("Error") for x in results) / len(sampled))


def test_slow_tools_wait_side_by_side_and_a_hung_or_wordy_one_is_cut_short(agent, episodes):
    meeting = "[time.sleep(.01) for _ in iter(lambda: len(open('calls').read()) < 6, False)]"  # of three calls
    job = agents.write_job(HERE.resolve(), agent, f"({meeting}, time.sleep(99 * (x == 1)), 'a' * 999)[2]", max_reply=5)
    _, sampled = next(steps_of(sessions.fresh(job, "scoring.timeout_seconds=2", "grpo.max_new_tokens=200"), episodes))
    results = {x["content"] for *_, row in sampled for x in row["turns"] if x["role"] == "tool"}
    assert "aaaaa [994 more characters]" in results and any("2 s" in each for each in results)


def test_a_resume_calls_nothing_again_and_goes_the_way_that_was_stored(agent):
    job = agents.write_job(HERE, agent, agents.IMPURE, train={"epochs": 2})
    with sessions.begin(job) as session:
        sessions.train(session, 1)
        sessions.save_copy(session, "early")
    whole, _ = sessions.finish(job)
    shutil.copytree(whole / "rollouts", "early/rollouts", dirs_exist_ok=True)  # as after a kill in the last step
    Path("calls").unlink()
    resumed, _ = sessions.finish(job, "output=early")
    assert not Path("calls").exists()
    other, _ = sessions.finish(job, "output=other")
    first, *rest = (hash_file(each / "model/model.safetensors") for each in (whole, resumed, other))
    assert [first == each for each in rest] == [True, False]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("def f(x):\n    return x", {}, "can't be described as a tool"),
        ("class f:\n    pass", {"tools": [], "env": "agent.py:f"}, "can't be called as an environment"),
        ("def f(messages, metadata):\n    return 5", {"tools": [], "env": "agent.py:f"}, "returned .5.. Make it"),
    ],
)
def test_a_faulty_tool_or_environment_is_named(agent, source, settings, message):
    job = agents.write_job(HERE, agent, rewards=["valid_json"], **settings)
    Path("agent.py").write_text(source)
    with pytest.raises(TruetuneError, match=message):
        sessions.train(sessions.fresh(job))


def test_eval_and_report_show_whole_episodes(cli, agent):
    job = agents.write_job(HERE, agent, lora={}, train={"max_steps": 1})
    run, _ = sessions.finish(job, "eval={metrics: ['agent.py:varied'], max_new_tokens: 110}")
    shown = cli("eval", run, "--data=val.jsonl", "--metric=agent.py:varied", "--output=out.jsonl")
    assert "tool_calls" in shown.stdout, shown.stderr
    turns = json.loads(Path("out.jsonl").read_text().splitlines()[0])["messages"]
    assert [each["role"] for each in turns[:3]] == ["assistant", "tool", "assistant"]
    assert cli("report", run, "--output=page.html").returncode == 0 and "tool" in Path("page.html").read_text()


@pytest.mark.slow
def test_episodes_become_conversations_to_train_on(agent, cluster):
    agents.write_job(HERE, agent)
    flags = ["--data=train.jsonl", "--tool=agent.py:f", "--temperature=0", "--output=made.jsonl"]
    assert "constructor arguments" not in truetune("data", "generate", agent, *flags, env=cluster).stderr
    made = list(map(json.loads, Path("made.jsonl").read_text().splitlines()))
    assert all(row["tools"][0]["function"]["name"] == "f" and row["messages"][2]["role"] == "tool" for row in made)
    assert sessions.examples(sessions.plan(tiny.write_job(HERE, agent, made)))


def test_a_servers_samples_are_corrected_as_in_trl_and_it_may_restart(agent, server, episodes, monkeypatch):
    job, score = agents.write_job(HERE.resolve(), agent, lora={"dropout": 0}), Task.scored_examples

    def restart_after_a_step(*arguments):
        if len(episodes) == 1:
            server.stop()
            threading.Timer(0.5, server.start).start()
        return score(*arguments)

    monkeypatch.setattr(Task, "scored_examples", restart_after_a_step)
    steps = assert_follows_trl(job, agent, {}, episodes, f"sampler.url={server.url}")
    assert all(step["logprob_gap"] < (0.05 if PROGRAM else 1e-4) for step in steps)  # so it had each step's adapter
    assert len(server.adapters()) <= 1


def test_a_server_with_another_model_or_none_and_every_weight_are_refused(agent, llama, server):
    url = f"sampler.url={server.url}"
    with pytest.raises(InputError, match="trains every weight"):
        sessions.fresh(agents.write_job(HERE, agent), url)
    with pytest.raises(InputError, match=r"the server has .*, and not"):
        sessions.fresh(agents.write_job(HERE, llama, lora={}), url, "model.chat_template=plain")
    with pytest.raises(TruetuneError, match="doesn't answer"):
        sessions.fresh(agents.write_job(HERE, agent, lora={}), "sampler.url=http://127.0.0.1:1")


def test_a_runs_adapter_answers_on_the_server_as_in_eval(cli, agent, server):
    run, _ = sessions.finish(agents.write_job(HERE, agent, lora={}, train={"max_steps": 1}))
    for name, more in {"ours": [], "theirs": [f"--sampler-url={server.url}"]}.items():
        done = cli("eval", run, "--data=train.jsonl", "--metric=agent.py:varied", f"--output={name}.jsonl", *more)
        assert done.returncode == 0, done.stderr
    ours, theirs = (Path(f"{name}.jsonl").read_text().splitlines() for name in ("ours", "theirs"))
    assert sum(map(str.__eq__, ours, theirs)) >= (6 if PROGRAM else 8)  # the real one computes in bf16


@pytest.mark.slow
def test_a_run_replays_on_other_workers_without_its_server_or_its_tool(agent, server, cluster):
    job = agents.write_job(HERE.resolve(), agent, agents.IMPURE, lora={})
    truetune("train", job, f"sampler.url={server.url}", "cluster.workers=2", env=cluster)
    assert not server.adapters()
    server.stop()
    Path("calls").unlink()
    truetune("verify", "runs/tiny", "--replay", "--workers=1", env=cluster)
    assert not Path("calls").exists()
    shutil.rmtree("runs/tiny/rollouts/step-000002")
    assert "at step 2 the model did" in truetune("verify", "runs/tiny", "--replay", env=cluster, expect=1).stderr
