"""What `check` says of the tokens that a step computes, beside those that reach the model."""

import re

import pytest

from tests import sessions, tiny


@pytest.mark.parametrize(("shared", "own"), [(300, 20), (100, 200), (0, 40)], ids=["tools", "micro-batches", "none"])
def test_check_counts_the_tokens_that_the_model_is_given(cli, tmp_path, llama, shared, own):
    rows = [tiny.row(f"t{n}", "x" * shared + chr(65 + n) + "z" * own, "cat") for n in range(32)]
    job = tiny.write_job(tmp_path, llama, rows, train={"batch_size": 16, "epochs": 1, "packs_per_step": 2})
    shown = int(re.search(r"computed per step +(\d+)", cli("check", job).stdout)[1])

    session = sessions.fresh(job)
    given = []

    def count(module, arguments):
        if module.training:
            given.append(arguments[0].numel())

    session.trainer.model.module.get_input_embeddings().register_forward_pre_hook(count)
    steps = len(sessions.train(session))
    assert shown == pytest.approx(sum(given) / steps, abs=16)  # an example's last token is never fed in
