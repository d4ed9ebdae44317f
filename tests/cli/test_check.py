import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jobs.demo import make_data
from tests import plain, tiny

REPOSITORY = Path(__file__).parents[2]


def test_check_prints_the_plan_with_no_ray_no_mlflow_and_no_weights(tmp_path):
    model, rows = tiny.save_model(tmp_path / "model"), tiny.rows(21)
    (model / "model.safetensors").write_bytes(b"not weights")
    train = [*rows, tiny.row("long", "x" * 2000)]
    job = tiny.write_job(tmp_path, model, train, data={"overlength": "exclude"}, train={"epochs": 2})
    program = "import sys; sys.modules.update(ray=None, mlflow=None); import truetune.__main__"
    done = subprocess.run([sys.executable, "-c", program, "check", job], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    encoded = plain.encode(model, rows)
    lengths = sorted(len(tokens) for tokens, _ in encoded)
    supervised = sum(len(tokens) - start for tokens, start in encoded)
    assert (
        f"examples 21 tokens {sum(lengths)} supervised tokens {supervised} length min {lengths[0]}, "
        f"p50 {lengths[10]}, p90 {lengths[18]}, p99 {lengths[20]}, max {lengths[20]} rejections 1 "
    ) in " ".join(done.stdout.split())
    assert "steps 6 " in " ".join(done.stdout.split())
    assert "1 of 22 rows are over data.max_seq_len" in done.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.target_modules=[q_proj, v_porj]", 'has no module "v_porj". Did you mean v_proj?'),
        ("lora.target_modules=mlp", "PEFT can't adapt"),
        ("model.name=./no/such/folder", "neither a folder nor a model on the hub"),
        ("model.name=.", "has no config.json"),
        ("data.train.path=gone.jsonl", "gone.jsonl: can't read the manifest"),
        ("output=job.yaml/run", "is a file or is read-only"),
        ("output=.", "holds model, which a run would overwrite"),
        ("mlflow.tracking_uri=./mlruns", "dropped its file store"),
    ],
)
def test_mistakes_in_a_job_are_refused(cli, tmp_path, llama, override, message):
    Path("model").mkdir()
    job = tiny.write_job(tmp_path, llama, tiny.rows(3))
    assert message in cli("check", job, "output=run", override).refusal()


def test_a_model_with_no_tokenizer_is_refused(cli, tmp_path):
    model = tiny.save_model(tmp_path / "m", "gpt2")
    for path in model.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in cli("check", tiny.write_job(tmp_path, model, tiny.rows(3))).refusal()


def test_remote_code_needs_its_key(cli, tmp_path):
    model = tiny.save_model(tmp_path / "m")
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert "model.trust_remote_code" in cli("check", tiny.write_job(tmp_path, model, tiny.rows(3))).refusal()


def test_a_row_past_a_position_table_is_refused(cli, tmp_path, model_of):
    job = tiny.write_job(tmp_path, model_of("gpt2"), [tiny.row("a"), tiny.row("b", "x" * 200)])
    assert "line 2: the row is 204 tokens, but the model was made for 128" in cli("check", job).refusal()


def test_a_row_past_a_rotary_context_is_refused_only_if_the_rope_is_dynamic(cli, tmp_path):
    for kind, status in (("linear", 0), ("dynamic", 2)):
        rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 10000.0}
        model = tiny.save_model(tmp_path / kind, max_position_embeddings=128, rope_parameters=rope)
        outcome = cli("check", tiny.write_job(tmp_path, model, [tiny.row("b", "x" * 200)]))
        assert outcome.returncode == status
        assert "the model was made for 128" in outcome.stderr


def test_the_demo_job_pins_what_its_generator_makes(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(REPOSITORY)
    assert cli("check", "jobs/demo.yaml", f"output={tmp_path}").returncode == 0
    for split in ("train", "val"):
        assert Path(f"jobs/demo/{split}.jsonl").read_bytes() == make_data.manifest(split)
        assert Path(f"jobs/demo/text-{split}.jsonl").read_bytes() == make_data.text_manifest(split)
        assert Path(f"jobs/demo/preference-{split}.jsonl").read_bytes() == make_data.preference_manifest(split)


def test_check_shows_rows_and_a_histogram(cli, tmp_path, llama):
    rows = [tiny.row("a", "[red]\x1b⟦x\n", "cat"), *tiny.rows(30)]
    said = cli("check", tiny.write_job(tmp_path, llama, rows), "--samples", "2").stdout
    assert f'line 1, id "a"\n    [red]\\x1b\\u27e6x\\n⟦cat{tiny.EOS}⟧\n' in said
    assert f"    {rows[15]['prompt']}⟦{rows[15]['target']}{tiny.EOS}⟧\n" in said
    lengths = [len(tokens) for tokens, _ in plain.encode(llama, rows)]
    bars = [tuple(map(int, bar)) for bar in re.findall(r"^ +(\d+)-(\d+) +(\d+)", said, re.MULTILINE)]
    assert [count for *_, count in bars] == [sum(low <= n <= high for n in lengths) for low, high, _ in bars]
    assert sum(count for *_, count in bars) == len(rows)


def test_a_job_that_will_not_fit_is_told_what_to_change(cli, tmp_path):
    def peak(*overrides):
        said = cli("check", job, "cluster.workers=1", "cluster.gpus_per_worker=0", "--memory", "3", *overrides)
        return said, re.search(r"per worker: ([\d.]+ GiB)", said.stdout)[1]

    job = tiny.write_job(tmp_path, "HuggingFaceTB/SmolLM2-135M", tiny.rows(8))
    full, _ = peak()
    sum_and_moments, of_the_head = 134_515_008 * 16, 49152 * 576 * 10
    assert f"gradients and optimizer  {(sum_and_moments + of_the_head) / 2**30:.2f} GiB" in full.stdout
    sharded, size = peak("cluster.shard=true", "cluster.workers=2")
    assert f"cluster.shard=true cluster.workers=2 ({size})" in full.stderr
    assert re.search(r"Try lora.r=16 model.quantize=nf4 \(.*; lora.r=16 \(", full.stderr)
    assert sharded.returncode == full.returncode == 0
    assert "Warning" not in peak("lora.r=16")[0].stderr
    advice = peak("model.from_scratch=true")[0].stderr
    assert "cluster.shard=true" in advice and "lora" not in advice  # which such a job refuses
