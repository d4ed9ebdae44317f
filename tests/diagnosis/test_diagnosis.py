"""`audit`, `blame` and `report` on runs whose wrong rows are known."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from peft import PeftModel
from playwright.sync_api import sync_playwright
from sklearn.metrics import precision_recall_fscore_support
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import chat_shapes, sessions, tiny
from tests.commands import truetune
from tests.diagnosis.conftest import MARKUP
from tests.finished import read_json
from truetune.data.rows import Row
from truetune.diagnosis.gradients import ADAPTER
from truetune.diagnosis.influence import GradientIndex
from truetune.runs.checkpoints.visits import read_visits
from truetune.runs.folder import RunFolder
from truetune.runs.report.answers import review_answers
from truetune.runs.report.of_run import run_report
from truetune.runs.report.page import Page
from truetune.runs.report.rows import ShownRow
from truetune.storage.location import locate


def logprob(model, tokens, supervised):
    logprobs = model(torch.tensor(tokens)[None]).logits[0, :-1].log_softmax(-1)
    return logprobs[torch.arange(len(tokens) - 1), torch.tensor(tokens[1:])][torch.tensor(supervised[1:])].sum()


def as_json(outcome):
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


def test_each_visit_is_recorded_once_with_the_plain_models_loss(tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, tiny.rows(10), train={"epochs": 2, "batch_size": 4, "learning_rate": 0})
    with sessions.begin(job) as session:
        sessions.train(session, 4)
    shutil.rmtree(Path(session.folder.checkpoints))  # so that the steps are taken again, and saved at other times
    run, _ = sessions.finish(job)
    visits = read_visits(RunFolder(locate(run))).to_pylist()
    assert [each["step"] for each in visits] == [step for step in range(1, 7) for _ in range(4 if step % 3 else 2)]
    model, examples = AutoModelForCausalLM.from_pretrained(llama), {x.id: x for x in sessions.examples(session.planned)}
    for each in visits:
        example = examples[each["id"]]
        assert each["count"] == len(example.targets)
        assert each["loss"] == pytest.approx(-logprob(model, example.tokens, example.supervised).item(), rel=1e-4)


def test_audit_lists_the_flipped_labels_by_their_lines_in_the_table(cli, flawed):
    assert read_json(flawed.run / "summary.json")["suspects"] >= 3
    assert (
        f"See: truetune audit {flawed.run}"
        in cli(
            "train",
            flawed.folder / "job.yaml",
            *flawed.settings,
            f"mlflow.tracking_uri=sqlite:///{flawed.folder}/mlflow.db",
        ).stdout
    )
    found = as_json(cli("audit", flawed.run, "--top", "10", "--json"))
    scores = [row["score"] for row in found["rows"]]
    assert (len(scores), scores) == (10, sorted(scores, reverse=True))
    flipped = [row for row in found["rows"] if row["place"] in flawed.wrong]
    assert len(flipped) == len(flawed.wrong)
    assert all(row["prompt"].endswith(row["answer"]) and row["answer"] != row["target"] for row in flipped)
    [conflict] = found["conflicts"]
    assert [row["place"].rpartition(" ")[2] for row in conflict["rows"]] == ["2", "342"]
    assert min(flawed.wrong) in cli("audit", flawed.run).stdout


def test_blame_finds_the_rows_that_taught_an_answer(cli, flawed):
    found = as_json(cli("blame", flawed.run, "--prompt", "a red blue the house", "--top", "20", "--json"))
    assert found["answer"] == " river"
    assert sum(row["target"] == " river" for row in found["rows"]) >= 15  # of 20, where chance would give 2
    assert all(row["score"] < 0 for row in found["against"])
    assert sum(row["target"] == " river" for row in found["against"]) <= 2
    parts = {each: each.stat().st_mtime_ns for each in flawed.run.glob("diagnosis/gradients/*/*")}
    damaged = min(parts)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    again = cli("blame", flawed.run, "--prompt", "a red blue the house", "--answer", " river", "--top", "20", "--json")
    assert as_json(again) == found
    assert [each for each, written in parts.items() if each.stat().st_mtime_ns != written] == [damaged]


@pytest.mark.slow
def test_a_proof_tells_a_cause_from_none(cluster, flawed):
    asked = "blame", flawed.run, "--prompt", "a red blue the house", "--prove", "--json"
    shutil.rmtree(flawed.run / "diagnosis/gradients", ignore_errors=True)  # so that the cluster computes them
    done = truetune(*asked, "--top", "70", env=cluster)
    proof = json.loads(done.stdout)["proof"]
    assert "That takes about 1 minute" in done.stderr
    assert proof["is_cause"]
    assert proof["without"] < proof["control"] - 2
    assert proof["answers"]["without"] != proof["answers"]["control"] == " river"
    tokens = AutoTokenizer.from_pretrained(flawed.run / "model")("a red blue the house river" + tiny.EOS).input_ids
    supervised = np.arange(len(tokens)) >= len(tokens) - 2
    model = AutoModelForCausalLM.from_pretrained(flawed.run / "model")
    assert proof["trained"] == pytest.approx(logprob(model, tokens, supervised).item(), abs=1e-3)
    assert not json.loads(
        truetune("blame", flawed.run, "--prompt", "a red blue the cat", "--top", "1", "--prove", "--json").stdout
    )["proof"]["is_cause"]
    assert not list(flawed.folder.glob(".proof*"))


@pytest.mark.parametrize("kind", ["pairs", "preferences"])
def test_projected_gradients_keep_the_angles_of_pefts(tmp_path, llama, kind):
    rows, more = (tiny.rows(12), {}) if kind == "pairs" else (tiny.preference_rows(12), {"preference": {}})
    job = tiny.write_job(tmp_path, llama, rows, lora={"r": 8}, train={"batch_size": 2, "learning_rate": 0.02}, **more)
    run, _ = sessions.finish(job)
    shutil.rmtree(run / "checkpoints")
    index = GradientIndex.of(RunFolder(locate(run).absolute()))
    assert index.steps == [ADAPTER]
    examples = list(index.tables.examples(index.positions.tolist()))
    ours = index.model.load(on_gpu=False)((ADAPTER, examples))
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(llama), run / "adapter", is_trainable=True
    ).eval()
    weights, whole = [each for each in model.parameters() if each.requires_grad], []
    for example in examples:
        first, *others = (logprob(model, each.tokens, each.supervised) for each in example.sequences)
        whole.append(torch.cat([each.flatten() for each in torch.autograd.grad(first - sum(others), weights)]).numpy())
    norms = np.linalg.norm(whole, axis=1)
    errors = (ours @ ours.T - np.array(whole) @ np.array(whole).T) / np.outer(norms, norms)
    assert np.abs(errors).max() < 0.15  # five standard deviations of 2,048 sums


@pytest.mark.parametrize("kind", ["chat", "text", "preferences", "grpo"])
def test_each_kind_of_run_is_diagnosed_or_refused_with_the_reason(cli, tmp_path, llama, kind):
    model = tiny.save_model(tmp_path / "model", vocab_size=340)
    chat_shapes.tokenizer(chat_shapes.CHATML).save_pretrained(model)
    turns = [[chat_shapes.user(x["prompt"]), chat_shapes.assistant(x["target"])] for x in tiny.rows(12)]
    rows, sections = {
        "chat": ([tiny.chat_row(f"c{n}", *turns[n], *turns[n - 1][: 2 * (n % 2)]) for n in range(12)], {}),
        "text": ([tiny.text_row(x["id"], x["target"] * 8) for x in tiny.rows(12)], {"data": {"max_seq_len": 30}}),
        "preferences": (tiny.preference_rows(12), {"preference": {}}),
        "grpo": (
            tiny.prompt_rows(12),
            {"grpo": {"rewards": [tiny.write_reward(tmp_path)], "group_size": 2, "max_new_tokens": 3}},
        ),
    }[kind]
    job = tiny.write_job(
        tmp_path, model, rows[:9], rows[9:], lora={"r": 2}, train={"batch_size": 3, "epochs": 2}, **sections
    )
    run, _ = sessions.finish(job)
    assert cli("report", run).returncode == 0
    assert b"<polyline" in (run / "report.html").read_bytes()
    audit, blame = cli("audit", run, "--json"), cli("blame", run, "--prompt", "the cat", "--answer", " sees", "--json")
    if kind == "grpo":
        assert "learnt from its own answers" in audit.refusal()
        assert "learnt from its own answers" in blame.refusal()
        return
    assert {row["id"] for row in as_json(audit)["rows"]} == {row["id"] for row in rows}
    assert {row["id"] for row in as_json(blame)["rows"]} == {row["id"] for row in rows[:9]}


def scored(number, reference, answer):
    texts = {"id": str(number), "prompt": f"question {number} {MARKUP}", "reference": reference, "answer": answer}
    return texts | {"scores": {"exact_match": float(reference == answer)}}


def test_the_labels_figures_are_scikit_learns():
    draw, labels = np.random.default_rng(0), ["a", "b", "c", "never"]
    references, answers = draw.choice(labels, 200).tolist(), draw.choice(["a", "b", "c", "made up"], 200).tolist()
    rows = list(map(scored, range(200), references, answers))
    shown = {x["id"]: ShownRow(Row(x["id"], "", "", {"metadata": {"odd": int(x["id"]) % 2}}), "val", "") for x in rows}
    review = review_answers("model", rows, shown, [], {})
    precision, recall, _, support = precision_recall_fscore_support(references, answers, labels=labels, zero_division=0)
    assert [each.precision or 0 for each in review.labels] == pytest.approx(precision)
    assert [each.recall for each in review.labels] == pytest.approx(recall)
    assert [each.rows for each in review.labels] == support.tolist()
    assert review.invented == [("made up", answers.count("made up"))]
    assert len(review.wrong) == sum(map(str.__ne__, references, answers))
    means = [np.mean([x["scores"]["exact_match"] for x in rows[odd::2]]) for odd in (0, 1)]
    assert [each.score["mean"] for each in review.slices["metadata.odd"]] == pytest.approx(means)


def test_a_spike_shows_its_rows_and_mlflow_gets_no_text_unless_it_may(tmp_path, llama, store):
    rows = [tiny.row(f"t{n}", f"{n % 7}:", " the cat") for n in range(60)]
    rows[50] = tiny.row("odd", "5:", " zqxj" * 9)
    train = {"batch_size": 2, "shuffle": False, "learning_rate": 0.05, "lr_scheduler": "constant", "warmup_steps": 0}
    job = tiny.write_job(tmp_path, llama, rows, train=train, mlflow={"tracking_uri": store})
    for sends_rows in (True, False):
        run, _ = sessions.finish(job, f"mlflow.rows={sends_rows}", f"output={tmp_path}/{sends_rows}", track=True)
        page = mlflow.MlflowClient(store).download_artifacts(
            read_json(run / "summary.json")["mlflow_run_id"], "report.html"
        )
        assert "<polyline" in Path(page).read_text()
        assert ("zqxj" in Path(page).read_text()) == sends_rows
    [spike] = run_report(RunFolder(locate(run))).spikes
    assert (spike.step, [row["id"] for row in spike.rows]) == (26, ["odd", "t51"])


def test_the_page_in_a_browser_keeps_text_as_text_and_searches_it(cli, flawed, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    (tmp_path / "mine.html").write_text("<p>mine")
    assert "holds something else" in cli("report", flawed.run, "--output", "mine.html").refusal()
    assert cli("report", flawed.run, "--output", "run.html").returncode == 0
    both = flawed.folder / "model", flawed.run
    flags = "--data", flawed.folder / "val.jsonl", "--metric", "exact_match", "--report", "eval.html"
    assert cli("eval", *both, *flags).returncode == 0
    many = [scored(n, "ab"[n % 2], MARKUP if n % 5 else "a") for n in range(10_000)]
    train = [ShownRow(Row(str(n), f"question {n}", "a"), "train", "") for n in range(1000)]
    (tmp_path / "many.html").write_bytes(
        Page(MARKUP, "", [], reviews=[review_answers(MARKUP, many, {}, train, {})]).html()
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        ).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "run.html").as_uri())
        assert page.locator(".confusion tr").count() == 5
        assert page.locator("td", has_text=MARKUP).count() == 1
        assert page.locator("#suspects article").count() >= 3
        page.goto((tmp_path / "eval.html").as_uri())
        assert page.locator("h2").all_text_contents() == [f"Answers of {each}" for each in both]
        page.goto((tmp_path / "many.html").as_uri())
        assert (page.title(), page.locator("img").count(), page.locator("output").text_content()) == (MARKUP, 0, "9000")
        page.locator("input").fill("QUESTION 1234 <")
        assert page.locator(".wrong article:not([hidden]) > dl > dd").all_text_contents() == [
            f"question 1234 {MARKUP}",
            "a",
            MARKUP,
        ]
        assert len(requests) == 3
