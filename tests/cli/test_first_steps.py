"""What a newcomer meets: missing extras, other releases of libraries, odd inputs and the first progress lines."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests import tiny
from truetune.cli.progress import RunDisplay
from truetune.data.rows import parse_row
from truetune.data.tokenize import tables
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import TruetuneError, private_part
from truetune.signals.digest import Digest
from truetune.signals.event import Event


@pytest.mark.parametrize(
    ("package", "extra", "overrides"),
    [("sacrebleu", "chrf", ["eval.metrics=chrf"]), ("bitsandbytes", "qlora", ["model.quantize=nf4", "lora={}"])],
)
def test_a_missing_optional_package_is_named_with_its_extra(
    cli, tmp_path, llama, monkeypatch, package, extra, overrides
):
    monkeypatch.setitem(sys.modules, package, None)
    job = tiny.write_job(tmp_path, llama, tiny.rows(2))
    assert cli("check", job, *overrides).refusal().endswith(f"Run `pip install 'truetune[{extra}]'`.")


def test_a_private_part_that_a_library_has_lost_is_named():
    with pytest.raises(TruetuneError, match=r"This release of torch lacks torch.nn:Module._gone.*constraints.txt"):
        private_part("torch.nn:Module._gone")


def test_a_named_pipe_is_refused_as_a_manifest(cli, tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, tiny.rows(2))
    Path("train.jsonl").unlink()
    os.mkfifo("train.jsonl")
    for command in ("check", job), ("pin", job), ("eval", llama, "--data=train.jsonl"):
        assert "it is a pipe or a device" in cli(*command).refusal()


def test_an_override_of_thousands_of_dots_is_refused(cli, tmp_path, llama):
    assert (
        "nested over 16 deep"
        in cli("check", tiny.write_job(tmp_path, llama, tiny.rows(2)), "a." * 5000 + "b=1").refusal()
    )


def test_a_huge_row_is_rejected_with_its_true_length_and_never_tokenised_whole(monkeypatch):
    tokenizer, sizes, encode = RowTokenizer.of(tiny.tokenizer(), 320, 64), [], RowTokenizer.encode
    huge, usual = tiny.row("huge", "the cat sees a dog " * 15_000), tiny.row("usual")
    length = sum(map(len, tokenizer.encode([huge["prompt"], huge["target"]]))) + 1
    monkeypatch.setattr(
        RowTokenizer, "encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts)
    )
    [first], [second] = tables.encode_rows(
        [parse_row(json.dumps(x).encode(), "train") for x in (huge, usual)], tokenizer
    )
    assert json.loads(first["rejection"])["encoded_tokens"] == length
    assert max(sizes) <= tables.PIECE
    assert tokenizer.decode(second["tokens"]) == "the cat sees a dog<|end|>"


def test_the_time_left_leaves_out_the_first_step_and_waits_for_a_few(capsys):
    with RunDisplay() as screen:
        sizes = {"total_parameters": 5, "trainable_parameters": 5, "tokens_per_step": 1, "on_policy": False}
        screen.show(Event(0, "", "config", sizes | {"examples": 1, "total_steps": 10, "task_metrics": []}))
        for step, seconds in enumerate([300, 2, 9, 2], 1):
            screen.show(
                Event(0, "", "training_step", {"step": step, "time_ms": seconds * 1000, "loss": 1, "tokens_per_sec": 1})
            )
    first, *early, last = capsys.readouterr().err.splitlines()
    assert "1 example in 10 steps" in first
    assert len(early) == 3 and "left" not in "".join(early)
    assert last.endswith(", 0:00:12 left")


@pytest.mark.parametrize(("is_one_run", "count"), [(True, 4), (False, 6)])
def test_a_run_of_ours_counts_a_step_that_a_resume_repeated_once(is_one_run, count):
    digest = Digest(is_one_run)
    for step in 1, 2, 3, 2, 3, 4:
        digest.add(Event(0, "", "training_step", {"step": step, "loss": 1 / step}))
    assert digest.curves["loss"].count == count


def test_each_change_in_the_number_of_workers_is_told_once(capsys):
    device = {"type": "cpu", "name": "x", "precision": "fp32", "path": "fast"}
    with RunDisplay() as display:
        for workers in (4, 4, 2, 2, 4, 4):
            display.show(Event(0, "", "init", {"workers": workers, "device": device}))
    assert [line.partition(";")[0] for line in capsys.readouterr().err.splitlines()] == [
        f"Workers: {workers}" for workers in (4, 2, 4)
    ]
