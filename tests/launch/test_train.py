"""`truetune train` as a process, on the shared Ray cluster."""

import json
import math
from pathlib import Path

import mlflow
import pytest
import torch

from tests import plain, tiny
from tests.commands import logged, truetune
from tests.finished import VAL, Run, mlflow_runs, read_json

ROWS = tiny.rows(23)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("llama", "fast"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("gpt2", "fast"), ("gemma2", "fast"), ("bloom", "plain")]
        ),
    ],
)
def test_two_workers_give_the_plain_loops_numbers(cluster, store, tmp_path, model_of, family, path):
    model, settings = model_of(family), {"batch_size": 6, "epochs": 2, "learning_rate": 0.003}
    job = tiny.write_job(
        tmp_path, model, ROWS, VAL, train=settings | {"shuffle": False}, mlflow={"tracking_uri": store}
    )
    outcome = truetune("train", job, "cluster.workers=2", env=cluster)
    run = Path("runs/tiny")
    assert (
        f"Workers: 2; device cpu ({read_json(run / 'run.json')['device']['name']}), precision fp32, {path} path"
        in outcome.stderr
    )
    assert ("slower plain path" in outcome.stderr) == ("plain, because" in outcome.stdout) == (path == "plain")
    assert mlflow_runs(run)[0].data.tags["truetune.device.path"] == path

    reference, train, val = plain.load(model), plain.encode(model, ROWS), plain.encode(model, VAL)
    initial, _ = plain.score(reference, val)
    expected = plain.train(reference, train, **settings)
    final, accuracy = plain.score(reference, val)
    steps = [event["data"] for event in logged(run, "training_step")]
    assert [step["step"] for step in steps] == list(range(1, 9))
    for name in ("loss", "lr", "grad_norm"):
        assert [step[name] for step in steps] == pytest.approx([step[name] for step in expected], rel=1e-4)

    summary = read_json(run / "summary.json")
    assert summary["initial_val"]["loss"] == pytest.approx(initial.item(), rel=1e-4)
    figures = {"loss": final.item(), "perplexity": final.exp().item(), "accuracy": accuracy}
    assert summary["final_val"] == pytest.approx(figures, rel=1e-3)
    assert summary["perplexity_reduction_ratio"] == pytest.approx((initial - final).exp().item(), rel=1e-3)
    counts = [sum(len(tokens) - start for tokens, start in train[n : n + 6]) for n in range(0, 23, 6)]
    second_epoch = sum(step["loss"] * count for step, count in zip(expected[4:], counts, strict=True)) / sum(counts)
    assert summary["epochs"][1]["train_loss"] == pytest.approx(second_epoch, rel=1e-4)
    assert plain.score(plain.load(run / "model"), val)[0].item() == pytest.approx(final.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "shard"), [(3, False), (1, False), (3, True)])
def test_the_bytes_follow_the_job_and_not_the_workers(cluster, lora_run, tmp_path, workers, shard):
    overrides = [f"cluster.workers={workers}", f"cluster.shard={shard}", "train.checkpoint_every=null", "output=other"]
    truetune("train", lora_run.job, *overrides, env=cluster)
    other = Run(lora_run.job, tmp_path / "other")
    assert other.results() == lora_run.results()
    assert len(list(other.folder.glob("logs/*/*.jsonl"))) == workers


def test_a_pipe_gets_a_few_plain_lines(lora_run):
    lines = lora_run.outcome.stderr.splitlines()
    assert len(lines) < 30
    assert all(line.isprintable() for line in lines)
    assert "tokens per step" in lora_run.outcome.stderr
    assert str(lora_run.folder / "model") in lora_run.outcome.stdout
    assert " path fast " in " ".join(lora_run.outcome.stdout.split())
    assert read_json(lora_run.folder / "rejections.jsonl")["id"] == "long"


def test_mlflow_holds_the_run_once_and_its_model_answers(cli, lora_run, store, llama):
    before = lora_run.adapter, (lora_run.folder / "model" / "model.safetensors").stat().st_mtime_ns
    assert "already finished" in truetune("train", lora_run.job, "mlflow.registered_model=tiny").stderr
    truetune("sync", lora_run.folder)
    assert before == (lora_run.adapter, (lora_run.folder / "model" / "model.safetensors").stat().st_mtime_ns)

    client, summary = mlflow.MlflowClient(store, store), read_json(lora_run.folder / "summary.json")
    run = client.get_run(summary["mlflow_run_id"])
    assert (run.info.run_name, run.info.status) == ("tiny", "FINISHED")
    assert (run.data.params["lora.r"], run.data.params["train.packs_per_step"]) == ("4", "4")
    pins = [pin["sha256"][:32] for pin in map(read_json(lora_run.job)["data"].get, ("train", "val"))]
    assert sorted(each.dataset.digest for each in run.inputs.dataset_inputs) == sorted(pins)
    assert {"logs", "summary.json", "run.json"} <= {file.path for file in client.list_artifacts(run.info.run_id)}

    for name, event_type in (("loss", "training_step"), ("val_loss", "validation")):
        points = sorted((p.step, p.value, p.timestamp) for p in client.get_metric_history(run.info.run_id, name))
        events = logged(lora_run.folder, event_type)
        assert points == [(e["data"]["step"], e["data"][name], round(e["timestamp"] * 1000)) for e in events]
    for name in run.data.metrics:
        steps = [point.step for point in client.get_metric_history(run.info.run_id, name)]
        assert len(steps) == len(set(steps))

    [output] = run.outputs.model_outputs
    [version] = client.search_model_versions("name = 'tiny'")
    assert version.run_id == run.info.run_id
    mlflow.set_tracking_uri(store)
    try:
        pipeline = mlflow.transformers.load_model(f"models:/{output.model_id}")
        [answer] = mlflow.pyfunc.load_model(f"models:/{output.model_id}").predict(["the cat"])
    finally:
        mlflow.set_tracking_uri(None)
    assert answer.startswith("the cat")
    with torch.no_grad():
        loss, _ = plain.score(pipeline.model, plain.encode(llama, VAL))
    assert math.isclose(loss, summary["final_val"]["loss"], rel_tol=1e-4)


def test_another_job_is_refused_in_the_same_folder(cli, lora_run):
    record = (lora_run.folder / "run.json").read_bytes()
    message = cli("train", lora_run.job, "train.seed=5", "lora.r=8", "model.trust_remote_code=true").refusal()
    assert "lora.r was 4 and is now 8; model.trust_remote_code was false and is now true; train.seed was 0" in message
    assert (lora_run.folder / "run.json").read_bytes() == record


def test_a_corrected_job_replaces_a_run_that_never_loaded_its_model(cli, lora_run, tmp_path):
    record = read_json(lora_run.folder / "run.json")
    (tmp_path / "run").mkdir()
    for device, status in ((record["device"], 2), (None, 0)):
        (tmp_path / "run" / "run.json").write_text(json.dumps(record | {"device": device}))
        assert (
            cli("check", lora_run.job, "output=run", "train.batch_size=2", "train.packs_per_step=2").returncode
            == status
        )


def test_ray_data_reports_the_first_bad_line_and_leaves_nothing(cluster, tmp_path, llama):
    rows = [tiny.row(str(n), metadata={"filler": "x" * 100_000}) for n in range(1, 21)]
    for line in (9, 19):
        rows[line - 1]["target"] = tiny.EOS
    message = truetune("train", tiny.write_job(tmp_path, llama, rows), env=cluster, expect=2).refusal()
    assert "train.jsonl line 9: the target holds the EOS token" in message
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_run_that_diverges_ends_failed_with_its_cause(cluster, store, tmp_path, llama):
    job = tiny.write_job(
        tmp_path, llama, ROWS, name="diverges", train={"learning_rate": 1e9}, mlflow={"tracking_uri": store}
    )
    outcome = truetune("train", job, "cluster.workers=2", env=cluster, expect=1)
    assert "Traceback" not in outcome.stderr
    cause = read_json(Path("runs/diverges/failure.json"))["cause"]
    assert cause.startswith('Step 2: a loss is NaN or far too large, on the examples "t')
    assert cause in outcome.stderr
    assert [path.name for path in Path("runs/diverges/logs").iterdir()] == ["attempt-001"]
    assert [run.info.status for run in mlflow_runs(Path("runs/diverges"))] == ["FAILED"]
