"""Preference rows: what is supervised, and what is refused."""

from pathlib import Path

import pytest

from tests import chat_shapes, tiny
from tests.chat_shapes import assistant, user

[PAIR] = tiny.preference_rows(1)
CHAT = PAIR | {
    "prompt": [user("a"), assistant("b"), user("c")],
    "chosen": [assistant("d")],
    "rejected": [assistant("e")],
}


@pytest.fixture
def check(cli, tmp_path):
    chat_shapes.tokenizer(chat_shapes.CHATML).save_pretrained(
        base := tiny.save_model(tmp_path / "base", vocab_size=340)
    )
    return lambda rows, *more, val=None: cli("check", tiny.write_job(Path(), base, rows, val, preference={}), *more)


def test_check_shows_that_only_the_two_answers_are_supervised(check):
    shown = [line.strip() for line in check([CHAT]).stdout.splitlines() if "<|im_start|>" in line]
    assert [line.split(":")[0] for line in shown] == ["chosen", "rejected"]
    assert [line.partition("⟦")[2] for line in shown] == ["d<|im_end|>⟧\\n", "e<|im_end|>⟧\\n"]


@pytest.mark.parametrize(
    ("rows", "overrides", "cause"),
    [
        ([PAIR | {"rejected": PAIR["chosen"]}], [], "line 1: chosen and rejected are the same"),
        ([CHAT | {"rejected": [assistant("d", name="x")]}], [], "have the same tokens"),
        ([PAIR | {"chosen": CHAT["chosen"]}], [], "must all be strings"),
        ([PAIR | {"rejected": ""}], [], "rejected is empty"),
        ([CHAT | {"chosen": [*CHAT["prompt"], assistant("d")]}], [], "chosen must begin with the assistant's"),
        ([PAIR | {"metadata": {"source_split": "test"}}], [], "held-out"),
        ([PAIR, PAIR | {"chosen": "other"}], [], "is already on line 1"),
        ([PAIR | {"rejected": " x" * 200}], ["data.max_seq_len=100"], "over data.max_seq_len"),
        ([PAIR], ["preference=null"], "line 1: the row is a preference pair. Add `preference:"),
        ([PAIR, tiny.row("plain")], [], "line 2: the row has no chosen and rejected"),
        ([PAIR], ["distill.teacher.name=base"], "each choose the loss"),
    ],
)
def test_refusals(check, rows, overrides, cause):
    assert cause in check(rows, *overrides).refusal()


def test_the_splits_may_not_overlap_and_long_pairs_can_be_left_out(check):
    assert "both answers are also in" in check([PAIR], val=[PAIR | {"id": "v"}]).refusal()
    assert "every row's prompt is in" in check([PAIR], val=[PAIR | {"id": "v", "rejected": "no"}]).refusal()
    rows = [PAIR, PAIR | {"id": "long", "rejected": " x" * 200}]
    assert "1 of 2 rows are over" in check(rows, "data.max_seq_len=100", "data.overlength=exclude").stderr
