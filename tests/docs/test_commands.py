"""The `truetune` commands in the manual, as they are written there. A tiny model stands in for SmolLM2."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from tests import chat_shapes, tiny
from tests.commands import HUNG, ROOT
from truetune.cli.app import app
from truetune.job.file import load_job
from truetune.preflight.starter import TEXT_MODEL

# The tutorial comes first, since the others go on from its files; and import.md last, since it replaces them.
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md"), key=lambda x: (x.stem != "tutorial", x.stem == "import", x)),
]
BLOCKS = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
LINES = [line.partition("  # ")[0].strip() for block in BLOCKS for line in block.replace("\\\n", "").splitlines()]
COMMANDS = list(dict.fromkeys(line for line in LINES if re.search(r"(^|\| |-m )truetune ", line)))
# They need a cluster and a bucket, a browser, a large model, or a long or a second run. Other tests run their like.
ONLY_PARSED = ("ray job submit", "truetune ui", "--replay", "truetune sweep", "qwen3-8b")


@pytest.mark.parametrize("line", COMMANDS)
def test_every_flag_and_key_exists(line):
    words = shlex.split(line)
    words, command = words[words.index("truetune") + 1 :], typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    given = command.make_context("truetune", words).params
    load_job(ROOT / "jobs" / "demo.yaml", given.get("overrides") or ())


def test_every_make_target_exists():
    named = {target for page in PAGES for target in re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.M)}
    assert named == set(re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split())


@pytest.mark.slow
def test_they_run_one_after_another(cluster):
    chat_shapes.tokenizer(chat_shapes.CHATML).save_pretrained(tiny.save_model(Path(TEXT_MODEL), vocab_size=340))
    sheet = "question,answer\n" + "".join(f"{row['prompt']},{row['target']}\n" for row in tiny.rows(30))
    chat = {"messages": [chat_shapes.user("the"), chat_shapes.assistant("cat")]}
    annotation = {"result": [{"value": {"text": ["cat"]}}]}
    files = {
        "problems.csv": sheet,
        "chats.jsonl": json.dumps(chat),
        "label-studio.json": json.dumps([{"data": {"question": "the"}, "annotations": [annotation]}]),
        "axolotl.yml": "base_model: a\ndatasets: [{path: b, type: alpaca}]",
    }
    for name, text in (files | {"train.log": "step 1 loss 2.5\n", "train.py": "print('step 1 loss 2.5')"}).items():
        Path(name).write_text(text)
    Path("out").mkdir()
    Path("out/trainer_state.json").write_text('{"log_history": [{"step": 1, "loss": 2.5}]}')
    environment = os.environ | cluster | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = ""
    for line in (line for line in COMMANDS if not any(part in line for part in ONLY_PARSED)):
        done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True, timeout=HUNG)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        printed += done.stdout
    assert "json change" in printed and Path("bookings.gguf").exists()
    assert Path("merged/model.safetensors").exists()
