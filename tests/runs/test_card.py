"""The model card, and what else a run's folders say of how to use the model."""

import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests import plain, sessions, tiny
from tests.finished import read_json
from tests.prompted import TEXT, chats, save_base, train
from truetune.preflight.prompting import prompting_of
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.runs.results.card import card
from truetune.runs.results.summary import read_summary
from truetune.storage.location import locate


def run_snippet(text):
    """Runs the card's Python as a user would, with a text of their own. Returns its variables."""
    source = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    source = re.sub(r"max_new_tokens=\d+", "max_new_tokens=6", source.replace("{text}", TEXT))
    exec(source.replace("Your prompt", TEXT), names := {})
    return names


def stored(folder):
    run = RunFolder(locate(str(folder)))
    return read_record(run), read_summary(run)


@pytest.mark.parametrize("kind", ["pairs", "apart", "tools"])
@pytest.mark.parametrize("part", ["model", "adapter"])
def test_the_snippet_prompts_and_decodes_as_evaluation_does(prompted, monkeypatch, capsys, kind, part):
    run = prompted(kind)
    monkeypatch.chdir(run.folder / part)
    found, expected = ModelCard.load("README.md"), run.answer(6)
    capsys.readouterr()
    assert run_snippet(found.text)["inputs"].input_ids[0].tolist() == run.prompt
    assert capsys.readouterr().out == f"{expected}\n"
    assert found.data.library_name == {"model": "transformers", "adapter": "peft"}[part]
    assert stored(run.folder)[0].pins.manifests["train"].sha256 in found.text
    assert str(run.folder.parent) not in found.content


def test_the_snippet_gives_a_template_its_parts_and_its_date(prompted, monkeypatch):
    run = prompted("dated")
    record, summary = stored(run.folder)
    planned = sessions.plan(run.folder.with_name("job.yaml"))
    prompting = prompting_of(record.job, planned.data.indexes["train"], planned.info.tokenizer)
    monkeypatch.chdir(run.folder / "model")
    text = card(record.model_copy(update={"prompting": prompting}), summary, is_adapter=False)
    assert run_snippet(text)["inputs"].input_ids[0].tolist() == run.prompt


def test_an_adapter_with_new_tokens_answers_as_its_model_does(llama, tmp_path, monkeypatch):
    run, answers = train(tmp_path, llama, [tiny.row("a", TEXT)], "model.new_tokens=[<plan>]", lora={"r": 2}), []
    for part in ("model", "adapter"):
        monkeypatch.chdir(run.folder / part)
        answers.append(run_snippet(Path("README.md").read_text())["answer"].tolist())
    assert answers[0] == answers[1]


def test_the_card_names_no_folder_and_says_what_its_figures_are_of(llama, gemma, tmp_path):
    first = train(tmp_path, llama, tiny.rows(2), lora={"r": 2}).folder
    sections = {"distill": {"teacher": {"name": str(gemma)}}, "eval": {"metrics": ["chrf"], "max_new_tokens": 2}}
    job = tiny.write_job(tmp_path, llama, tiny.rows(2), lora={}, **sections)
    record, summary = stored(sessions.finish(job, f"model.adapter={first}")[0])
    summary["shipped_val"]["chrf"], summary["saved_in_fp32"] = 0.1234, "rounding would lose much"
    text = card(record, summary, is_adapter=False)
    assert str(tmp_path.parent) not in text and f"Teacher: `{gemma.name}`" in text
    assert "On 2 examples that it was trained on." in text and "validat" not in text.lower()
    assert "% | 0.1234 |" in text and "fp32, since rounding would lose much." in text


def test_the_card_says_how_often_a_manifest_is_repeated(llama, tmp_path):
    run = sessions.finish(tiny.write_job(tmp_path, llama, tiny.rows(2)), "data.train.repeat=1.5")[0]
    assert "2 examples, each 1.5 times an epoch" in (run / "model/README.md").read_text()


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_the_generation_config_keeps_no_way_of_decoding(tmp_path, lora):
    run = train(tmp_path, save_base(tmp_path / "base"), chats([TEXT]), lora=lora)
    for file in run.folder.glob("*/generation_config.json"):
        assert read_json(file).keys() == {"eos_token_id", "do_sample"} and not read_json(file)["do_sample"]
    model = plain.load(run.folder / "model")
    assert model.generation_config.repetition_penalty in (None, 1)
