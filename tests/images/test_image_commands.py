"""A run on images, followed through the commands that use it."""

import base64
import json
import re
import shutil
from pathlib import Path

import mlflow
import pytest

from tests import families, pictures, sessions
from tests.commands import truetune
from tests.finished import read_json
from tests.images.test_image_training import write_job
from truetune.job.hashes import hash_file
from truetune.preflight.forgetting import write_without
from truetune.runs.folder import RunFolder
from truetune.storage.location import locate


def test_a_finished_run_answers_with_its_images_everywhere(cli, seeing, store, capsys):
    job = write_job(seeing("gemma3"), lora={}, eval={"metrics": ["f1"], "max_new_tokens": 5})
    shown = cli("check", job).stdout
    assert "images             4, of 4 tokens each" in shown and "[4 image tokens]" in shown
    run, _ = sessions.finish(job)
    model, processor = families.load(run / "model", "gemma3"), pictures.own_processor(run / "model", "gemma3")

    def own_answer(message, most=5):
        inputs = pictures.own_inputs(processor, [message], prompting=True)
        return processor.decode(model.generate(**inputs, max_new_tokens=most)[0, inputs["input_ids"].shape[1] :])

    expected, path = own_answer(pictures.asked("the cat", 1)), "pictures/1.png"
    assert cli("generate", run, "the cat", "--image", path, "--max-new-tokens=5").stdout == f"{expected}\n"
    assert "can't be read" in cli("generate", run, "a", "--image", "gone.png").refusal()

    outcome = cli("eval", run, "--data=val.jsonl", "--metric=f1", "--max-new-tokens=5", "--output=out.jsonl", "--json")
    loss = json.loads(outcome.stdout)["models"][0]["loss"]
    assert loss == pytest.approx(read_json(run / "summary.json")["final_val"]["loss"], rel=1e-5)
    answers = [json.loads(line)["answer"] for line in Path("out.jsonl").read_text().splitlines()]
    assert answers == [own_answer(row["messages"][0]) for row in pictures.rows(2, "v", 100)]

    assert cli("report", run).returncode == 0
    assert (run / "report.html").read_text().count('<img src="data:image/jpeg') >= 3
    assert "by their text alone" in cli("audit", run).refusal()
    assert "by their text alone" in cli("blame", run, "--prompt=a").refusal()

    shutil.copy(path, "your-image.png")
    card = re.search(r"```python\n(.*?)```", (run / "model/README.md").read_text(), re.DOTALL)[1]
    exec(card.replace('"."', repr(str(run / "model"))).replace("Your prompt", "the cat").replace("=256", "=5"), {})
    assert capsys.readouterr().out == f"{expected}\n"

    assert cli("sync", run, "--mlflow", store).returncode == 0
    client = mlflow.MlflowClient(store)
    [output] = client.get_run(read_json(run / "summary.json")["mlflow_run_id"]).outputs.model_outputs
    served = mlflow.pyfunc.load_model(client.get_logged_model(output.model_id).artifact_location)
    url = "data:image/png;base64," + base64.b64encode(Path(path).read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "the cat"}]
    answer = served.predict({"messages": [{"role": "user", "content": parts}], "max_tokens": 5})
    assert answer["choices"][0]["message"]["content"] == expected

    assert cli("verify", run).returncode == 0
    Path(path).write_bytes(pictures.png(9))
    Path("pictures/2.png").unlink()
    changed = cli("verify", run)
    assert changed.returncode == 1 and '1.png" has changed' in changed.stderr and "1 other image" in changed.stderr


def test_forgetting_keeps_the_other_rows_images(seeing):
    run, _ = sessions.finish(write_job(seeing("llava"), lora={}))
    write_without(RunFolder(locate(run)), ["t7"], RunFolder(locate("elsewhere/new").absolute()))
    paths = sessions.plan(Path("elsewhere/new/job.yaml")).data.images.paths.values()
    assert len(paths) == 6 and {Path(path).parent for path in paths} == {Path("pictures").absolute()}


KILLS_ONCE = """
import os, pathlib, signal
def size(answer):
    calls = pathlib.Path({folder!r}, "calls")
    calls.open("a").write("x")
    if len(calls.read_text()) == 4:
        os.kill(os.getppid(), signal.SIGKILL)
    return len(answer)
"""


def test_the_same_bytes_on_three_workers_after_a_kill_and_sharded(tmp_path, seeing, cluster, store):
    Path("m.py").write_text(KILLS_ONCE.format(folder=str(tmp_path)))
    train = {"epochs": 2, "shuffle": True, "packs_per_step": 3, "checkpoint_every": 1}
    job = write_job(seeing("qwen3_vl"), lora={}, train=train, eval={"metrics": ["m.py:size"], "max_new_tokens": 2})
    spread = ["cluster.workers=3", "cluster.shard=true", f"mlflow.tracking_uri={store}"]
    assert "Image cache: 6 made, 0 reused" in truetune("train", job, *spread, env=cluster).stderr
    assert Path("runs/tiny/logs/attempt-002").exists()
    alone, _ = sessions.finish(job, "output=other/alone")
    assert len({hash_file(run / "adapter/adapter_model.safetensors") for run in (alone, Path("runs/tiny"))}) == 1
