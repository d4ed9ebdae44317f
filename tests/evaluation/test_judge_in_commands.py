"""A judge in `eval`, in `data generate` and in a run: what is refused, what is kept, and what a resume asks."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests import sessions, tiny
from tests.commands import TRUETUNE, truetune, wait_for
from tests.judge_server import Status, fickle, judge_server
from truetune.errors import InputError
from truetune.job.file import load_job
from truetune.job.schema import Judge
from truetune.preflight.inputs import check_inputs
from truetune.preflight.judges import with_its_folder

SECRET = "sk-0123456789abcdef"


@pytest.fixture
def server():
    with judge_server() as server:
        yield server


def flags(url):
    tiny.write_manifest(Path("rows.jsonl"), tiny.rows(4))
    return ["--data", "rows.jsonl", "--metric", "judge", "--judge-url", url, "--judge-model", "m", "--rubric", "Kind."]


def judged_job(folder, model, url, **sections):
    grpo = {"rewards": ["judge"], "group_size": 2, "max_new_tokens": 4}
    usual = {"grpo": grpo, "scoring": {"judge": {"url": url, "model": "m", "rubric": "Kind."}}}
    usual["train"] = {"batch_size": 2, "samples": 0}
    return tiny.write_job(folder, model, tiny.prompt_rows(6), tiny.prompt_rows(2, "v"), **usual | sections)


def test_eval_keeps_the_reasons_and_asks_nothing_the_second_time(cli, llama, server):
    command = ["eval", llama, *flags(server.url), "--max-new-tokens=4", "--output=out.jsonl", "--json"]
    first, lines = cli(*command), Path("out.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))
    assert sorted(row["reasons"]["judge"] for row in rows) == [f"request {n}" for n in (2, 3, 4, 5)]
    assert cli(*command).stdout == first.stdout and len(server.requests) == 5
    assert json.loads(first.stdout)["models"][0]["judge"] == pytest.approx(sum(row["judge"] for row in rows) / 4)


def test_refusals(cli, llama, tmp_path):
    for url in ("http://me:hunter2@127.0.0.1:1/v1", "http://127.0.0.1:1/v1?key=hunter2"):
        for command in (["eval", llama, *flags(url)], ["check", judged_job(tmp_path, llama, url)]):
            message = cli(*command).refusal()
            assert "no credentials" in message and "hunter2" not in message
    assert "a web address" in cli("eval", llama, *flags("127.0.0.1:1")).refusal()
    assert "Add --judge-model" in cli("eval", llama, "--data", "rows.jsonl", "--metric", "judge").refusal()
    assert "Add scoring.judge" in cli("check", judged_job(tmp_path, llama, None, scoring={})).refusal()


def test_a_new_job_tries_its_judge_and_a_resumed_one_does_not(llama, server, tmp_path):
    job, server.reply = judged_job(tmp_path, llama, server.url), lambda request: Status(401)
    with pytest.raises(InputError, match="HTTP 401"):
        sessions.begin(job)
    server.reply = fickle
    sessions.begin(job).close()
    server.requests.clear()
    sessions.begin(job)
    assert not server.requests


def test_a_resume_keeps_the_judge_and_may_only_move_it(llama, server, tmp_path):
    job = judged_job(tmp_path, llama, server.url)
    began = sessions.begin(job).planned.inputs.identity["grpo.rewards.judge"]

    def resumed(*overrides):
        return check_inputs(load_job(job, overrides), job)

    assert resumed("scoring.judge.url=http://127.0.0.1:1").identity["grpo.rewards.judge"] == began
    for change in ("scoring.judge.rubric=Curt.", "scoring.judge.model=n"):
        with pytest.raises(InputError, match=r"scoring\.judge has another rubric or model"):
            resumed(change)
    for scoring in ({}, {"judge": {"model": "m", "rubric": "Kind."}}):
        judged_job(tmp_path, llama, None, scoring=scoring)
        assert resumed().job.scoring.judge.url == server.url and resumed().identity["grpo.rewards.judge"] == began


def test_a_run_may_be_a_judge(llama, tmp_path):
    run, _ = sessions.finish(tiny.write_job(tmp_path, llama, tiny.rows(2), lora={}))
    assert Path(with_its_folder(Judge(model=str(run), rubric="r")).model) == run / "model"
    with pytest.raises(InputError, match="truetune merge"):
        with_its_folder(Judge(model=str(run / "adapter"), rubric="r"))


def test_grpo_repeats_its_bytes_from_the_stored_scores_of_a_fickle_judge(llama, server, tmp_path):
    def trained(scores=None):
        session = sessions.fresh(judged_job(tmp_path, llama, server.url))
        if scores:
            shutil.copytree(scores, session.folder.scores, dirs_exist_ok=True)
        sessions.train(session)
        return session

    first = trained()
    assert sessions.weights(first).equal(sessions.weights(trained(first.folder.scores)))
    assert not sessions.weights(first).equal(sessions.weights(trained()))


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_hanging_judge(llama, server):
    server.reply, command = server.hang, [*TRUETUNE, "eval", llama, *flags(server.url), "--timeout=80000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: process.poll() is not None or server.requests, "a request")
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=120)[1].endswith("Interrupted.\n")


@pytest.mark.slow
def test_data_generate_keeps_what_the_judge_passes_and_asks_nothing_again(llama, server, tmp_path, cluster):
    rows = [tiny.row(f"r{n}", f"the cat {n}") for n in range(8)]
    teacher, _ = sessions.finish(tiny.write_job(tmp_path, llama, rows, train={"epochs": 60, "learning_rate": 0.01}))
    command = ["data", "generate", teacher, *flags(server.url), "--output=out.jsonl", "--min-score=0.5"]
    tiny.write_manifest(Path("rows.jsonl"), rows)
    first, asked = truetune(*command, env=cluster), len(server.requests)
    kept = [json.loads(line)["metadata"] for line in Path("out.jsonl").read_text().splitlines()]
    assert 0 < len(kept) < 8 and all(each["scores"]["judge"] >= 0.5 and each["reasons"]["judge"] for each in kept)
    assert truetune(*command, env=cluster).stdout == first.stdout and len(server.requests) == asked


@pytest.mark.slow
def test_a_run_outlives_its_judges_outage_and_replays_without_it(llama, server, tmp_path, cluster):
    """The cluster's nodes don't have the key: only the command does."""
    sections = {"eval": {"metrics": ["judge"]}, "cluster": {"workers": 2}}
    job, env, answered = judged_job(tmp_path, llama, server.url, **sections), cluster | {"OPENAI_API_KEY": SECRET}, []
    run, longest = tmp_path / "runs" / "tiny", f"scoring.judge.rubric={'Kind. ' * 3000}."

    def reply(request):
        if is_down and request.number > 8:
            return Status(403)
        answered.append(json.dumps(request.case))
        return fickle(request)

    server.reply, is_down = reply, True
    assert "the run goes on after step" in truetune("train", job, longest, env=env, expect=2).stderr
    judged_job(tmp_path, llama, None, scoring={}, **sections)
    is_down = False
    assert "MLflow" not in "".join(x for x in truetune("train", job, env=env).stderr.splitlines() if "Warning" in x)
    assert len(answered) == len(set(answered)) > 8
    assert {request.authorization for request in server.requests} == {f"Bearer {SECRET}"}
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert json.loads(min(run.glob("answers/*.json")).read_text())["rows"][0]["reasons"]["judge"]
    server.requests.clear()
    truetune("verify", run, "--replay", env=cluster)
    shutil.rmtree(run / "scores")
    assert "has no score for an answer" in truetune("verify", run, "--replay", env=cluster, expect=1).stderr
    assert not server.requests
