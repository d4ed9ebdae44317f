"""What a reviewer finds in MLflow, through its API and in a browser."""

import json
import os
from pathlib import Path

import mlflow

from tests import chat_shapes, plain, tiny
from tests.browser import mlflow_ui
from tests.finished import mlflow_runs, read_json
from tests.tracking.copies import unsent_copy
from truetune.preflight.tasks import SAMPLE_TOKENS


def test_the_samples_are_the_models_own_answers_before_and_after(chat_run, store):
    [run] = mlflow_runs(chat_run.folder)
    table = read_json(Path(mlflow.MlflowClient(store).download_artifacts(run.info.run_id, "samples.json", ".")))
    rows = {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["data"]}
    assert (len(table["data"]), rows["red"]["target"], rows["<b>the</b>"]["target"]) == (
        7,
        " cat<|im_end|>",
        f" dog{tiny.EOS}",
    )
    tokenizer = chat_shapes.tokenizer(None)
    prompt, stops = (
        tokenizer("<b>the</b>", return_tensors="pt"),
        tokenizer.convert_tokens_to_ids([tiny.EOS, "<|im_end|>"]),
    )
    for when, folder in (("before", chat_run.job.with_name("base")), ("after", chat_run.folder / "model")):
        tokens = plain.load(folder).generate(**prompt, max_new_tokens=SAMPLE_TOKENS, eos_token_id=stops)
        assert rows["<b>the</b>"][when] == tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])


def test_the_job_that_it_offers_is_the_runs_own(cli, lora_run, store):
    [run] = mlflow_runs(lora_run.folder)
    job = mlflow.MlflowClient(store).download_artifacts(run.info.run_id, "job.yaml", ".")
    assert cli("check", job).returncode == 0  # in the run's own folder, which refuses any other job
    assert "holds a run of another job" in cli("check", job, "train.seed=1").refusal()


def test_two_runs_in_the_browser(cli, lora_run, chat_run, store, tmp_path):
    folder = unsent_copy(lora_run, tmp_path / "run", store).folder
    assert cli("sync", folder).returncode == 0
    name = read_json(folder / "run.json")["run_id"]
    (lora,), (chat,) = mlflow_runs(folder), mlflow_runs(chat_run.folder)
    experiment = f"/#/experiments/{lora.info.experiment_id}"
    final = read_json(lora_run.folder / "summary.json")["final_val"]["loss"]
    [model] = mlflow.MlflowClient(store).get_run(lora.info.run_id).outputs.model_outputs
    compared = json.dumps([lora.info.run_id, chat.info.run_id])
    pages = {
        f"{experiment}/runs/{lora.info.run_id}": [f"→ {final:.4f}", "LoRA of rank 4", "1 of 30 rows are over"],
        f"{experiment}/runs/{lora.info.run_id}/model-metrics": ["tiny (loss)"],
        f"{experiment}/runs/{lora.info.run_id}/artifacts/warnings.json": ["View as table", "1 of 30 rows are over"],
        f"{experiment}/runs/{chat.info.run_id}": ["<img src=x> *sheet*.jsonl, 2 examples"],
        f"{experiment}/runs/{chat.info.run_id}/artifacts/samples.json": ["View as table", "<b>the</b>"],
        f'/#/compare-runs?runs={compared}&experiments=["{lora.info.experiment_id}"]': ["Comparing 2 Runs"],
        f"{experiment}/models/{model.model_id}": ["as the run tiny trained it", f"{name} v1"],
    }
    with mlflow_ui(tmp_path, os.environ | {"MLFLOW_TRACKING_URI": store}) as page:
        for address, texts in pages.items():
            page.goto(address)
            for text in texts:
                page.get_by_text(text).first.wait_for(state="attached")
            assert not page.locator("img[src=x]").count()
