"""The model that leaves a run is the one that was trained."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import plain, sessions, tiny
from tests.finished import read_json
from truetune.export.floats import narrow, widen
from truetune.job.model_files import ModelFiles
from truetune.model.weights.shipping import rounded
from truetune.runs.folder import RunFolder
from truetune.runs.outputs.unrounded import unrounded_tensors
from truetune.storage.location import locate

ROWS, VAL = tiny.rows(16), tiny.rows(12, "v")


@pytest.fixture
def base(model_of):
    return model_of("llama", dtype=torch.bfloat16)


def dtypes(folder):
    return {each.dtype for each in load_file(folder / "model.safetensors").values()}


@pytest.mark.parametrize(("code", "dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16)])
def test_an_update_far_below_half_a_unit_survives_rounding(code, dtype):
    generator = torch.Generator().manual_seed(0)
    weights = (torch.rand(1000, 512, generator=generator) + 1).to(dtype).float()
    weights *= torch.randn(weights.shape, generator=generator).sign()
    unit = torch.finfo(dtype).eps
    update = 0.05 * unit * torch.randn(weights.shape, generator=generator).sign()
    assert torch.equal((weights + update).to(dtype).float(), weights)

    saved = torch.from_numpy(widen(narrow((weights + update).numpy(), code, is_trained=True)[0]))
    assert ((saved - weights) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.03)
    assert (saved - weights - update).abs().max() < 2 * unit  # above 2, a unit is twice as large
    assert torch.equal(rounded(weights + update, dtype).float(), saved)
    assert torch.equal(rounded((weights + update)[300:], dtype).float(), saved[300:])  # as a shard or a block has it
    np.testing.assert_array_equal(widen(narrow(weights.numpy(), code, is_trained=True)[0]), weights)


@pytest.mark.parametrize("method", ["lora.r=4", "lora=null"])
def test_a_model_that_16_bits_would_spoil_is_saved_in_fp32(cli, base, method):
    job = tiny.write_job(Path(), base, ROWS, VAL, train={"learning_rate": 1e-6, "batch_size": 4})
    run, warnings = sessions.finish(job, method)
    summary = read_json(run / "summary.json")
    assert "rounding to bfloat16 would shift its loss" in summary["saved_in_fp32"]
    assert (dtypes(run / "model"), warnings) == ({torch.float32}, [])
    before, saved = (plain.score(plain.load(each), plain.encode(base, VAL))[0].item() for each in (base, run / "model"))
    assert before - saved == pytest.approx(summary["initial_val"]["loss"] - summary["final_val"]["loss"], rel=0.05)
    assert summary["shipped_val"] == summary["final_val"]

    chosen, [warning] = sessions.finish(job, method, "model.dtype=bf16", "name=chosen")
    assert dtypes(chosen / "model") == {torch.bfloat16} and "Leave model.dtype out" in warning
    if method != "lora=null":
        weights = (run / "model/model.safetensors").read_bytes()
        for each, output in ((run, "wide"), (chosen / "adapter", "narrow")):
            assert cli("merge", "--base-model", base, "--adapters", each, "--output", output).returncode == 0
        assert (Path("wide/model.safetensors").read_bytes(), dtypes(Path("narrow"))) == (weights, {torch.bfloat16})
        shutil.rmtree(run / "model")
        assert cli("sync", run).returncode == 0
        assert (run / "model/model.safetensors").read_bytes() == weights


def test_a_large_gain_stays_in_the_bases_dtype_and_its_task_metric_is_of_the_saved_files(cli, base):
    train = {"learning_rate": 0.02, "epochs": 6}
    job = tiny.write_job(Path(), base, ROWS, VAL, lora={}, train=train, eval={"metrics": "chrf"})
    run, _ = sessions.finish(job, "model.dtype=bf16")
    shipped = read_json(run / "summary.json")["shipped_val"]
    Path("scores.json").write_text(cli("eval", run, "--data", "val.jsonl", "--metric", "chrf", "--json").stdout)
    [scores] = read_json(Path("scores.json"))["models"]
    assert (shipped["loss"], shipped["chrf"]) == pytest.approx((scores["loss"], scores["chrf"]), rel=1e-5)

    run, _ = sessions.finish(job, "eval=null", "name=default")
    assert (dtypes(run / "model"), read_json(run / "summary.json")["saved_in_fp32"]) == ({torch.bfloat16}, None)


def test_a_model_whose_rounding_cannot_be_measured_is_saved_in_fp32(base):
    job = tiny.write_job(Path(), base, ROWS, VAL, lora={"target_modules": ["embed_tokens"]})
    run, _ = sessions.finish(job, "train.learning_rate=0.01")
    loss = plain.score(plain.load(run / "model"), plain.encode(base, VAL))[0].item()
    assert read_json(run / "summary.json")["shipped_val"]["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora.r=4"), ("llama", "lora=null"), ("mixtral", "lora=null")]
)
def test_the_unrounded_weights_are_those_of_the_same_run_in_fp32(model_of, family, method):
    job = tiny.write_job(Path(), model_of(family, dtype=torch.bfloat16), ROWS, VAL)
    run, wide = (sessions.finish(job, method, f"model.dtype={dtype}", f"name={dtype}")[0] for dtype in ("bf16", "fp32"))
    with ExitStack() as copies:
        found = unrounded_tensors(RunFolder(locate(run)), ModelFiles("", None, run / "model"), copies, pytest.fail)
        expected = load_file(wide / "model/model.safetensors")
        assert found.keys() == expected.keys()
        for name, tensor in found.items():
            np.testing.assert_array_equal(tensor.read().reshape(tensor.shape), expected[name], name)


def test_a_gguf_file_is_made_from_those(cli, base):
    job = tiny.write_job(Path(), base, ROWS, VAL, lora={"r": 4})
    for dtype in ("bf16", "fp32"):
        run, _ = sessions.finish(job, f"model.dtype={dtype}", f"output={dtype}")
        assert cli("export", run, "--gguf", f"{dtype}.gguf", "--type", "f32").stderr == ""
    assert Path("bf16.gguf").read_bytes() == Path("fp32.gguf").read_bytes()
    shutil.rmtree("bf16/adapter")
    assert "as the run saved them" in cli("export", "bf16", "--gguf", "saved.gguf", "--type", "f32").stderr
    assert Path("saved.gguf").read_bytes() != Path("fp32.gguf").read_bytes()


def test_merge_refuses_a_base_that_the_run_did_not_train_on(cli, base):
    shutil.copytree(base, "base")
    job = tiny.write_job(Path(), "base", ROWS, lora={"r": 2})
    first, _ = sessions.finish(job)
    second, _ = sessions.finish(job, f"model.name={first}/model", "name=second")
    shutil.copytree("base", "copy")
    assert cli("merge", "--base-model", "copy", "--adapters", first, second, "--output", "both").returncode == 0
    tiny.save_model(Path("base"), spread=0.1)
    for command in (
        ["merge", "--base-model", "base", "--adapters", first, "--output", "out"],
        ["generate", first / "adapter", "the"],
    ):
        assert "is not that of" in cli(*command).refusal()
    assert not Path("out").exists()


@pytest.mark.parametrize("method", ["lora.r=4", "lora=null", "model.from_scratch=true"])
def test_no_path_of_this_machine_is_in_the_model(tmp_path, base, method):
    run, _ = sessions.finish(tiny.write_job(tmp_path, base, ROWS, VAL), method)
    root = str(tmp_path.parent).encode()
    assert [file.name for file in (run / "model").iterdir() if root in file.read_bytes()] == []
