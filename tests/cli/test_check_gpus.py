"""What `truetune check` says of a job for GPUs, and of the plain path. It needs only a model's config."""

import re

import pytest

from tests import tiny
from tests.cuda import llamas

LONG_ROWS = [tiny.row(str(n), f"{n} " + "x" * 240, "x" * 250) for n in range(64)]  # of about 500 tokens


@pytest.fixture
def job_of(tmp_path):
    def job_of(shape, rows=LONG_ROWS):
        folder = llamas.folder_of(shape, max_position_embeddings=2**15, eos_token_id=0)
        tiny.tokenizer().save_pretrained(folder)
        (folder / "model.safetensors").write_bytes(b"never read")
        sections = {"lora": {"r": 16}, "train": {"batch_size": 64}, "data": {"max_seq_len": 2**15}}
        return tiny.write_job(tmp_path, folder, rows, tiny.rows(2), **sections)

    return job_of


def entry(outcome, name):
    assert outcome.returncode == 0, outcome.stderr
    return re.search(rf"^  {name}  +(.*)", outcome.stdout, re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("shape", "overrides", "packs"),
    [
        ("1B", [], 4),  # of up to 8,192 tokens
        ("1B", ["cluster.workers=8"], 4),
        ("1B", ["cluster.gpus_per_worker=0"], 8),
        ("tiny", [], 8),
        ("tiny", ["cluster.gpus_per_worker=1"], 2),  # of up to 16,384
    ],
)
def test_packs_fill_a_gpu_and_follow_from_the_job(cli, job_of, shape, overrides, packs):
    assert entry(cli("check", job_of(shape), *overrides), "packs per step") == str(packs)


def test_activation_checkpointing_comes_on_where_it_is_needed(cli, job_of):
    short, long = ([tiny.row("a", "x", "x" * length)] for length in (2000, 16000))
    assert entry(cli("check", job_of("8B", short)), "activations").startswith("kept")
    job = job_of("8B", long)
    again = [
        entry(cli("check", job, "cluster.gpus_per_worker=1", f"--memory={gib}"), "activations") for gib in (24, 80)
    ]
    assert [int(re.search(r"computed again in (\d+) of 32", each)[1]) < 32 for each in again] == [False, True]
    said = cli("check", job, "train.activation_checkpointing=false", "cluster.gpus_per_worker=1", "--memory", "40")
    assert entry(said, "activations") == "kept"
    assert "Try train.activation_checkpointing=true (" in said.stderr


def test_the_plain_path_is_shown_and_can_be_refused(cli, tmp_path, model_of, llama):
    job = tiny.write_job(tmp_path, llama, tiny.rows(3))
    assert entry(cli("check", job, "train.require_fast_path=true"), "path").startswith("fast")
    for key, name in (("model.name", "path"), ("distill.teacher.name", "teacher's path")):
        said = cli("check", job, plain := f"{key}={model_of('bloom')}")
        assert entry(said, name) == "plain, because it doesn't use transformers' attention interface"
        assert "slower plain path" in said.stderr
        assert cli("check", job, plain, "train.require_fast_path=true").refusal().count("train.require_fast_path") == 1


def test_attention_that_is_written_out_costs_the_square_of_the_length(cli, tmp_path, model_of):
    def activations(family, length):
        rows = [tiny.row("a", "x", "x" * length)]
        job = tiny.write_job(tmp_path, model_of(family, max_position_embeddings=2**17), rows)
        said = cli(
            "check", job, "cluster.gpus_per_worker=1", "data.max_seq_len=100000", "train.activation_checkpointing=false"
        ).stdout
        return float(re.search(r"activations +([\d.]+) GiB", said)[1])

    for family, growth in {"llama": 2, "gemma2": 4, "gpt_oss": 4, "bloom": 4}.items():
        assert activations(family, 80000) / activations(family, 40000) == pytest.approx(growth, rel=0.15), family
