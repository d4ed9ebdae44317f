"""A teacher's tokenizer against the student's, and the other checks of a teacher, through `truetune check`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import sessions, tiny


@pytest.fixture
def teacher(tmp_path, llama):
    return shutil.copytree(llama, tmp_path / "teacher")


def check(cli, student, teacher, *overrides, rows=None):
    job = tiny.write_job(Path(), student, rows or tiny.rows(5), distill={"teacher": {"name": str(teacher)}})
    return cli("check", job, *overrides)


def swap_two_ids(spec):
    vocabulary = spec["model"]["vocab"]
    vocabulary["Q"], vocabulary["Z"] = vocabulary["Z"], vocabulary["Q"]


@pytest.mark.parametrize(
    ("edit", "example"),
    [
        (swap_two_ids, r'In "Z|Q", the student\'s tokenizer gives \["."\] \(ids \[\d+\]\) where the teacher\'s'),
        (lambda spec: spec.update(normalizer={"type": "Lowercase"}), r'In "The cat sat\.", .* gives \["T", '),
        (lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True), r'teacher\'s gives \["Ġ", "T"'),
        (lambda spec: spec["model"]["merges"].pop(), r"the student's tokenizer gives \[\"\S+\"\] "),
    ],
)
def test_a_tokenizer_that_gives_other_ids_is_refused_with_an_example(cli, llama, teacher, edit, example):
    spec = json.loads((teacher / "tokenizer.json").read_text())
    edit(spec)
    (teacher / "tokenizer.json").write_text(json.dumps(spec))
    message = check(cli, llama, teacher).refusal()
    assert "distill.teacher.name: the tokenizers differ" in message
    assert re.search(example, message), message


def test_a_token_that_only_the_teacher_has_is_refused_only_in_a_row_that_holds_it(cli, llama, teacher):
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_special_tokens({"eos_token": "<think>"})
    tokenizer.save_pretrained(teacher)
    outcome = check(cli, llama, teacher)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    message = check(cli, llama, teacher, rows=[tiny.row("a"), tiny.row("b", target="a<think>")]).refusal()
    assert 'line 2: in the target, the student\'s tokenizer gives ["<", "t' in message


def test_a_token_past_the_smaller_head_is_refused(cli, llama, model_of):
    assert "has only 260 embeddings" in check(cli, llama, model_of("llama", vocab_size=260)).refusal()


def test_mistakes_are_laid_at_the_teachers_key(cli, llama, model_of, teacher):
    assert "distill.teacher.name: the folder . has no config.json" in check(cli, llama, ".").refusal()
    long = [tiny.row("a", "x" * 200)]
    assert "but the teacher was made for 128" in check(cli, llama, model_of("gpt2"), rows=long).refusal()
    cache = ["distill.top_k=4", "distill.cache=job.yaml/cache"]
    assert "distill.cache: " in check(cli, llama, teacher, *cache).refusal()


def test_check_gives_the_size_of_the_cache_before_it_exists(cli, llama, teacher):
    report = check(cli, llama, teacher, "distill.top_k=64", rows=tiny.rows(40)).stdout
    assert "parts there        0 of " in report
    assert not Path("runs").exists()
    sessions.begin(Path("job.yaml"), "distill.top_k=64").close()
    stored = sum(path.stat().st_size for path in Path("runs/teacher-cache").glob("*/part-*"))
    assert int(re.search(r"\((\d+) bytes\)", report)[1]) == pytest.approx(stored, rel=0.05)
    assert re.search(r"parts there +(\d+) of \1\n", cli("check", "job.yaml", "distill.top_k=64").stdout)


def test_pin_resolves_the_teachers_revision(cli, llama):
    Path("t.jsonl").write_bytes(b"rows")
    text = f"name: a\nmodel: {{name: {llama}}}\ndata: {{train: t.jsonl}}\ndistill:\n  teacher:\n    name: "
    Path("job.yaml").write_text(text + "HuggingFaceTB/SmolLM2-135M\n")
    assert cli("pin", "job.yaml").returncode == 0
    assert Path("job.yaml").read_text().endswith('\n    revision: "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"\n')
