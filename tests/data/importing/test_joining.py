"""A prompt never runs into its target."""

from pathlib import Path

import pytest

from tests.data.importing.files import NAMED, delimited, json_lines, pairs, read
from truetune.job.file import load_job


@pytest.fixture
def take(cli):
    def take(rows, *flags):
        Path("a.csv").write_text(delimited(rows))
        return cli("data", "import", "a.csv", *NAMED, "--output", "out.jsonl", "--overwrite", *flags)

    return take


def test_every_prompt_gets_a_line_break_and_the_job_knows(take, llama):
    assert (
        "A line break" in take([("What is 2+3", "5"), ("Add 1 and 1:", "2")], "--job=j.yaml", "--model", llama).stdout
    )
    assert pairs(read()) == [("What is 2+3\n", "5"), ("Add 1 and 1:\n", "2")]
    assert load_job(Path("j.yaml")).data.prompt_template == "{prompt}\n"


def test_prompts_that_are_parted_stay_as_they_are(take):
    rows = [("2+3 =", "5"), ("One and one", " two"), ("Name it.\n", "Ada")]
    assert take(rows).returncode == 0 and pairs(read()) == rows


def test_targets_that_may_continue_their_prompts_are_refused_until_told(take):
    rows = [("import", " os"), ("os.pa", "th")]
    assert "line 3: unlike in other rows" in take(rows).refusal()
    assert take(rows, "--separator", "").returncode == 0 and pairs(read()) == rows
    assert take(rows, "--separator", "\\n").returncode == 0 and read()[1]["prompt"] == "os.pa\n"
    assert take(rows, "--chat").returncode == 0


@pytest.mark.parametrize("answers", [{"completion": "5"}, {"chosen": "5", "rejected": "6"}])
def test_known_kinds_of_file_are_parted_too_and_only_once(cli, answers):
    Path("a.jsonl").write_text(json_lines([{"prompt": "What is 2+3"} | answers]))
    cli("data", "import", "a.jsonl", "--output", "b.jsonl")
    cli("data", "import", "b.jsonl", "--output", "out.jsonl")
    assert read()[0]["prompt"] == "What is 2+3\n"
