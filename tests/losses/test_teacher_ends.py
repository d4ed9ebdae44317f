"""A teacher that ends its answers with another token than the student."""

import json
from pathlib import Path

import pytest
import torch

from tests import plain, sessions, tiny

THEIRS = 5
ROWS = [tiny.row(f"t{n}", f"{word}:", " a cat") for n, word in enumerate(tiny.WORDS[:8])]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, llama):
    """It has learnt the rows, and ends each with a token of its own."""
    folder, model, tokenizer = tmp_path_factory.mktemp("teacher"), plain.load(llama), tiny.tokenizer()
    examples = [([*tokens[:-1], THEIRS], start) for tokens, start in plain.encode(llama, ROWS)]
    plain.train(model, examples, batch_size=8, learning_rate=0.02, epochs=40)
    model.config.eos_token_id = model.generation_config.eos_token_id = THEIRS
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"eos_token": tokenizer.convert_ids_to_tokens(THEIRS)}))
    return folder


@pytest.mark.parametrize("way", [[], ["distill.top_k=4"], ["distill.on_policy=true", "distill.max_new_tokens=6"]])
def test_the_student_learns_to_stop_with_its_own_token(llama, teacher, way):
    distill = {"teacher": {"name": str(teacher)}, "alpha": 1, "temperature": 1}
    job = tiny.write_job(Path(), llama, ROWS, distill=distill, train={"learning_rate": 0.02, "epochs": 30})
    session = sessions.fresh(job, *way)
    assert session.planned.data.warnings == []
    example = next(session.planned_steps("train")).packs[0].examples[0]
    if session.planned.job.method.rollouts:  # its random answers would seldom reach an end, so ask the teacher there
        example = sessions.examples(sessions.plan(job))[0]
        logprobs = session.trainer.objective.teacher([example], 1.0)(slice(None), tiny.VOCABULARY).logprobs
        assert logprobs.isfinite().all() and logprobs[-1, 0].exp() > 0.9
        return
    sessions.train(session)
    with torch.no_grad():
        logits = session.trainer.forward([example]).logits(slice(None))
    assert logits[-1].softmax(-1)[0] > 0.8
