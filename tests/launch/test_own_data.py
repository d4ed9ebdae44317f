"""From a user's files to a model in MLflow."""

import json
from pathlib import Path

import mlflow
from transformers import AutoTokenizer, GenerationConfig

from tests import chat_shapes, tiny
from tests.commands import logged, truetune
from tests.finished import read_json


def test_a_chat_log_and_a_spreadsheet_train_one_model_that_carries_its_template(cli, cluster, store):
    model, tokenizer = tiny.save_model(Path("base"), vocab_size=340), chat_shapes.tokenizer(None)
    tokenizer.save_pretrained(model)
    Path("mine.jinja").write_text(chat_shapes.CHATML)
    chats = [{"messages": [chat_shapes.user(word), chat_shapes.assistant(" cat")] * 2} for word in tiny.WORDS[:5]]
    Path("chats.json").write_text(json.dumps(chats))
    Path("sheet.csv").write_text("prompt;completion\r\nthe; dog\r\na; dog\r\n")
    for source, output in (("chats.json", "chats.jsonl"), ("sheet.csv", "sheet.jsonl")):
        assert cli("data", "import", source, "--output", output).returncode == 0
    Path("job.yaml").write_text(
        "name: own\nmodel: {name: base, chat_template: mine.jinja}\ndata: {train: [chats.jsonl, sheet.jsonl]}\n"
        f"lora: {{r: 2}}\ncluster: {{workers: 1}}\nmlflow: {{tracking_uri: '{store}'}}\n"
    )
    assert cli("pin", "job.yaml").returncode == cli("check", "job.yaml", "data.cache=tokens").returncode == 0
    assert "Reused the tokens of 7 of 7 rows" in truetune("train", "job.yaml", "data.cache=tokens", env=cluster).stderr

    [step] = logged("runs/own", "training_step")
    assert step["data"]["supervised_tokens"] == 5 * 2 * 2 + 2 * 2
    assert AutoTokenizer.from_pretrained("runs/own/model").chat_template == chat_shapes.CHATML
    stops = GenerationConfig.from_pretrained("runs/own/model").eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == [tiny.EOS, "<|im_end|>"]
    run = mlflow.MlflowClient(store).get_run(read_json(Path("runs/own/summary.json"))["mlflow_run_id"])
    rows = {each.dataset.name: json.loads(each.dataset.profile)["num_rows"] for each in run.inputs.dataset_inputs}
    assert rows == {"chats.jsonl": 5, "sheet.jsonl": 2}

    assert cli("verify", "runs/own").returncode == 0
    Path("mine.jinja").write_text(chat_shapes.QWEN)
    assert "model.chat_template was" in cli("train", "job.yaml").refusal()
    Path("sheet.jsonl").write_text("")
    assert "sheet.jsonl has changed" in cli("verify", "runs/own").stderr
