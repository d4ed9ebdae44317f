import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from tests import plain, tiny
from tests.adapters import save_adapter
from tests.chat_shapes import user
from tests.finished import read_json
from tests.prompted import KINDS, SYSTEM, TEMPLATE, TEXT, TOOLS, chats, earlier_release, save_base, train
from truetune.cli.jobs.reports import describe_run


def says(folder, tokenizer, text, count=6):
    prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt")
    tokens = plain.load(folder).generate(**prompt, max_new_tokens=count)[0, prompt.input_ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture
def generate(cli):
    def generate(*arguments):
        outcome = cli("generate", *arguments, "--max-new-tokens", 6)
        assert outcome.returncode == 0, outcome.stderr
        return re.sub(r"\\x([01].)|\\u(....)", lambda code: chr(int(code[1] or code[2], 16)), outcome.stdout)[:-1]

    return generate


def test_a_model_and_an_adapter(generate, cli, llama):
    assert generate(llama, "the cat") == (before := says(llama, tiny.tokenizer(), "the cat"))
    cli(
        "merge",
        "--base-model",
        llama,
        "--adapters",
        save_adapter("a", llama, target_modules="all-linear"),
        "--output",
        "m",
        "--dtype",
        "fp32",
    )
    assert generate("a", "the cat") == says("m", tiny.tokenizer(), "the cat") != before
    assert "has no chat template" in cli("generate", llama, "a", "--chat").refusal()
    assert 'MODEL: "./no/such/one" is neither' in cli("generate", "./no/such/one", "a").refusal()


def test_a_prompt_gets_the_tokenizers_bos_and_not_its_eos(generate, llama):
    tokenizer, folder = tiny.tokenizer(), shutil.copytree(llama, "wrapping")
    tokenizer.bos_token = tiny.EOS
    around = [(tiny.EOS, tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{tiny.EOS} $A {tiny.EOS}", special_tokens=around)
    tokenizer.save_pretrained(folder)
    expected, unwanted = (says(llama, tiny.tokenizer(), f"{tiny.EOS}the cat{end}") for end in ("", tiny.EOS))
    assert generate(folder, "the cat") == expected != unwanted


@pytest.mark.parametrize("kind", KINDS)
def test_each_form_of_a_model_gets_the_tokens_of_training(generate, cli, prompted, kind):
    run = prompted(kind)
    flags = ["--base-model", run.folder.with_name("base"), "--dtype", "fp32"]
    assert cli("merge", *flags, "--adapters", run.folder, "--output", "merged").returncode == 0
    copies = [shutil.copytree(run.folder / part, f"copied-{part}") for part in ("model", "adapter")]
    assert {generate(model, TEXT) for model in (run.folder, "merged", *copies)} == {run.answer(6)}


def test_a_prompt_that_has_the_templates_form_is_not_filled_in_again(generate, prompted):
    run, filled = prompted("pairs"), TEMPLATE.replace("{text}", TEXT)
    assert {generate(run.folder, text) for text in (filled, filled + "\n", TEXT + "\n")} == {run.answer(6)}
    as_it_is = [run.prompt[0], *tiny.tokenizer().encode(TEXT)]
    assert generate(run.folder, TEXT, "--as-is") == run.answer(6, as_it_is) != run.answer(6)


def test_flags_overrule_the_system_prompt_and_the_tools(generate, cli, prompted):
    run = prompted("tools")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")

    def answer(system, tools):
        messages = [{"role": "system", "content": system}, user(TEXT)][0 if system else 1 :]
        return run.answer(6, tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True).input_ids)

    Path("tools.json").write_text(json.dumps(TOOLS[1:]))
    expected = [answer("the", TOOLS[1:]), answer(SYSTEM, None), answer(None, None)]
    choices = [["--system=the", "--tools=tools.json"], ["--no-tools"], ["--system=", "--no-tools"]]
    assert [generate(run.folder, TEXT, "--as-is", *flags) for flags in choices] == expected
    assert len(set(expected)) == 3
    assert "no place for tools" in cli("generate", prompted("dated").folder, "a", "--tools=tools.json").refusal()
    assert "is given plain text" in cli("generate", prompted("pairs").folder, "a", "--tools=tools.json").refusal()
    Path("tools.json").write_text("[1]")
    assert "in tools.json, tool 1 has no" in cli("generate", run.folder, "a", "--tools=tools.json").refusal()


def suggested(run):
    """Returns the arguments that a shell makes of the command that a run suggests."""
    line = describe_run(str(run.folder), read_json(run.folder / "summary.json")).splitlines()[-1]
    command = line.replace("Next: truetune generate", r"printf '%s\0'")
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True).stdout.split("\0")[:-1]


def test_the_suggested_command_has_a_rows_own_tools(generate, cli, tmp_path):
    rows = chats([TEXT, "a dog"])
    rows = [row | {"tools": [tool]} for row, tool in zip(rows, TOOLS, strict=True)]
    run = train(tmp_path, save_base(tmp_path / "base"), rows, "model.chat_template=chatml")
    assert generate(*suggested(run)) == run.answer(6)
    assert "had its own tools" in cli("generate", run.folder, TEXT, "--max-new-tokens=1").stderr
    Path("train.jsonl").unlink()
    assert suggested(run)[-2:] == ["--tools", "your-tools.json"]


def test_a_template_of_several_fields_is_the_users_to_fill_in(generate, cli, llama, tmp_path):
    template = "{a}'s\\n {b}\nA:"
    run = train(tmp_path, llama, [tiny.row("a", "the's\\n cat\nA:")], data={"prompt_template": template})
    assert "was trained on prompts like" in cli("generate", run.folder, "the").refusal()
    assert generate(run.folder, "the's\\n cat\nA:") == run.answer(6)
    assert suggested(run)[1] == template


def test_a_run_of_an_earlier_release_is_prompted_by_its_record(generate):
    run = earlier_release("pairs")
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    shutil.copy(earlier_release("chat") / "model/chat_template.jinja", run / "model")
    assert generate(run, "the") == says(run / "model", tokenizer, "the") != generate(run, "the", "--chat")
