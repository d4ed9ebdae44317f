import hashlib
from pathlib import Path

import pytest

from tests import tiny

SHA = hashlib.sha256(b"rows").hexdigest()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("train: {path: t.jsonl}  # mine", f'train: {{path: t.jsonl, sha256: "{SHA}"}}  # mine'),
        ("train: t.jsonl  # mine", f'train: {{path: "t.jsonl", sha256: "{SHA}"}}  # mine'),
        ("train:\n     path: t.jsonl # é\n  # next", f'train:\n     path: t.jsonl # é\n     sha256: "{SHA}"\n  # next'),
        ("train: {sha256: '...', path: t.jsonl}", f'train: {{sha256: "{SHA}", path: t.jsonl}}'),
        ("train:\n    sha256:  # later\n    path: t.jsonl", f'train:\n    sha256: "{SHA}"  # later\n    path: t.jsonl'),
        (f"train: {{path: t.jsonl, sha256: {'0' * 64}}}", f'train: {{path: t.jsonl, sha256: "{SHA}"}}'),
        (f"train: {{path: t.jsonl, sha256: {SHA.upper()}}}",) * 2,
    ],
)
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_pin_changes_nothing_but_the_pin(cli, llama, before, after, start, newline):
    def saved(data):
        text = f"{start}name: a   # b\nmodel: {{name: {llama}}}\ndata:\n  {data}\ntrain: {{learning_rate: 2e-4}}\n"
        return text.replace("\n", newline).encode()

    Path("t.jsonl").write_bytes(b"rows")
    Path("job.yaml").write_bytes(saved(before))
    assert SHA in cli("pin", "job.yaml").stdout
    assert Path("job.yaml").read_bytes() == saved(after)


def test_pin_resolves_a_hub_revision(cli):
    Path("t.jsonl").write_bytes(b"rows")
    Path("job.yaml").write_text("name: a\nmodel:\n  name: HuggingFaceTB/SmolLM2-135M\ndata: {train: t.jsonl}\n")
    assert cli("pin", "job.yaml").returncode == 0
    assert '\n  revision: "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"\n' in Path("job.yaml").read_text()


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize("pin", ["null", "0" * 64, "abc"])
def test_a_missing_or_wrong_pin_is_refused_with_the_command_that_fixes_it(cli, tmp_path, llama, command, pin):
    job = tiny.write_job(tmp_path, llama, tiny.rows(3)).rename("my job.yaml")
    message = cli(command, job, f"data.train.sha256={pin}").refusal()
    assert "train.jsonl" in message
    assert "`truetune pin 'my job.yaml'`" in message
    assert not Path("runs").exists()
