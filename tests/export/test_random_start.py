"""A seeded start from a config."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import plain, tiny
from truetune.errors import InputError
from truetune.export.random_start import save_start
from truetune.job.file import load_job
from truetune.preflight.inputs import check_inputs

ANEW = "model.from_scratch=true"


@pytest.fixture
def job(tmp_path, llama):
    """Its model is a config and a tokenizer."""
    model = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    return tiny.write_job(tmp_path, model, tiny.rows(3))


def start(job, name, *overrides):
    inputs = check_inputs(load_job(job, [ANEW, *overrides]), job)
    Path(name).mkdir()
    save_start(inputs.model_info().config, inputs.base, inputs.job.train.seed, Path(name))
    return Path(name, "model.safetensors").read_bytes()


def test_the_start_follows_the_seed_and_the_config(job):
    first = start(job, "a")
    torch.rand(3)
    assert first == start(job, "b") != start(job, "c", "train.seed=1")
    start(job, "d", "model.config={num_hidden_layers: 3, tie_word_embeddings: False, initializer_range: 1e-1}")
    model = plain.load("d")
    assert len(model.model.layers) == 3
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert model.lm_head.weight.std().item() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "To train it from its config, set model.from_scratch to true"),
        ([ANEW, "model.config.hiden_size=8"], 'no setting "hiden_size". Did you mean hidden_size?'),
        ([ANEW, "model.config.hidden_size=wide"], "model.config: the settings don't make a working model"),
        ([ANEW, "model.config.intermediate_size=-1"], "Check model.config"),
        ([ANEW, "model.config.vocab_size=260"], "has only 260 embeddings"),
    ],
)
def test_mistakes_are_refused(cli, job, overrides, message):
    assert message in cli("check", job, *overrides).refusal()


def test_heads_that_do_not_divide_are_refused_before_any_worker_starts(job):
    with pytest.raises(InputError, match="don't make a working model"):
        start(job, "a", "model.config.num_key_value_heads=3")


def test_the_keys_of_a_start_name_another_model(tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, tiny.rows(3))
    plain_job, anew, reshaped = (
        check_inputs(load_job(job, overrides), job).identity
        for overrides in ([], [ANEW], [ANEW, "model.config.pad_token_id=null"])
    )
    assert plain_job != anew != reshaped
