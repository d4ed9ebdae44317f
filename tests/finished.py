"""Finished runs, made once, and what makes two runs the same."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import mlflow
import pytest

from tests import chat_shapes, tiny
from tests.commands import truetune

VAL = tiny.rows(11, "v")
LORA = {"r": 4, "dropout": 0.2}
TIMINGS = ("tokens_per_sec", "time_ms", "wait_ms", "epoch_time_s", "total_training_time_s", "peak_memory_mb")


def read_json(path):
    return json.loads(path.read_text())


def mlflow_runs(folder):
    """What the store that a run folder records holds of it."""
    record = read_json(folder / "run.json")
    client = mlflow.MlflowClient(record["job"]["mlflow"]["tracking_uri"])
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, f"tags.`truetune.run_id` = '{record['run_id']}'")


@dataclass
class Run:
    job: Path
    folder: Path
    outcome: object = None

    @property
    def adapter(self):
        return (self.folder / "adapter" / "adapter_model.safetensors").read_bytes()

    def copy(self, folder):
        return Run(self.job, shutil.copytree(self.folder, folder))

    def results(self):
        """All that must not depend on how the run came to its end. MLflow holds it once."""
        summary, record = (read_json(self.folder / name) for name in ("summary.json", "run.json"))
        client = mlflow.MlflowClient(record["job"]["mlflow"]["tracking_uri"])
        [found] = mlflow_runs(self.folder)
        run = client.get_run(summary.pop("mlflow_run_id"))
        assert (run.info.run_id, run.info.status) == (found.info.run_id, "FINISHED")
        [model] = client.search_logged_models([run.info.experiment_id], f"source_run_id = '{run.info.run_id}'")
        assert [output.model_id for output in run.outputs.model_outputs] == [model.model_id]
        assert model.status == "READY"
        assert not (self.folder / "failure.json").exists()

        curves = {
            name: sorted(
                (point.step, None if name in TIMINGS else point.value)
                for point in client.get_metric_history(run.info.run_id, name)
            )
            for name in run.data.metrics
        }
        assert all(len(dict(curve)) == len(curve) for curve in curves.values())
        summary["epochs"] = list(map(_untimed, summary["epochs"]))
        weights = {
            path.name: path.read_bytes()
            for part in ("adapter", "model")
            for path in self.folder.glob(f"{part}/*.safetensors")
        }
        assert weights
        return {"weights": weights, "summary": _untimed(summary), "curves": curves}


def _untimed(figures):
    return {name: value for name, value in figures.items() if name not in TIMINGS}


def write_job(folder, model, store, lora):
    """40 steps with dropout. No batch divides the rows, and an epoch's last step has only one pack.

    Ray Train takes two checkpoints a second, which keeps the run going long enough to be broken into.
    """
    return tiny.write_job(
        folder,
        model,
        [*tiny.rows(29), tiny.row("long", "x" * 2000)],
        VAL,
        output=str(folder / "run"),
        data={"overlength": "exclude", "max_seq_len": 128},
        lora=lora,
        eval={"metrics": ["f1"], "max_new_tokens": 24},
        train={"batch_size": 7, "packs_per_step": 4, "epochs": 8, "learning_rate": 0.01, "checkpoint_every": 3},
        cluster={"workers": 2},
        mlflow={"tracking_uri": store},
    )


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture(scope="session")
def lora_run(cluster, store, tmp_path_factory, llama):
    job = write_job(tmp_path_factory.mktemp("lora"), llama, store, LORA)
    return Run(job, job.with_name("run"), truetune("train", job, "mlflow.registered_model=tiny", env=cluster))


@pytest.fixture(scope="session")
def full_run(cluster, store, tmp_path_factory, model_of):
    job = write_job(tmp_path_factory.mktemp("full"), model_of("gpt2", resid_pdrop=0.2, attn_pdrop=0.2), store, None)
    return Run(job, job.with_name("run"), truetune("train", job, "cluster.workers=1", env=cluster))


@pytest.fixture(scope="session")
def chat_run(cluster, store, tmp_path_factory):
    """On a chat log and a spreadsheet, both imported, under a template of the job's own."""
    folder, sheet = tmp_path_factory.mktemp("chat"), "<img src=x> *sheet*.jsonl"
    chat_shapes.tokenizer(None).save_pretrained(model := tiny.save_model(folder / "base", vocab_size=340))
    (folder / "mine.jinja").write_text(chat_shapes.CHATML)
    chats = [{"messages": [chat_shapes.user(word), chat_shapes.assistant(" cat")] * 2} for word in tiny.WORDS[:5]]
    (folder / "chats.json").write_text(json.dumps(chats))
    (folder / "sheet.csv").write_text("prompt;completion\r\n<b>the</b>; dog\r\na; dog\r\n")
    for source, output in (("chats.json", "chats.jsonl"), ("sheet.csv", sheet)):
        truetune("data", "import", source, "--output", output, cwd=folder)
    job = {
        "name": "chat",
        "output": str(folder / "run"),
        "model": {"name": str(model), "chat_template": str(folder / "mine.jinja")},
        "data": {"train": [str(folder / "chats.jsonl"), str(folder / sheet)], "cache": str(folder / "tokens")},
        "lora": {"r": 4},
        "train": {"epochs": 10, "learning_rate": 0.02, "samples": 7},
        "cluster": {"workers": 1},
        "mlflow": {"tracking_uri": store},
    }
    (path := folder / "job.yaml").write_text(json.dumps(job))
    for command in ("pin", "check"):
        truetune(command, path)
    return Run(path, folder / "run", truetune("train", path, env=cluster))
