"""LoRA on a mixture's experts, and experts in 4 bits, against PEFT's own layers on the same weights."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel

from tests import families, plain, sessions, tiny
from tests.finished import read_json
from truetune import compat
from truetune.export.trained import export_trained
from truetune.model.weights.quantised import InFile

ROWS, VAL = tiny.rows(8), tiny.rows(12, "v")
TRAIN = {"batch_size": 4, "learning_rate": 0.01}
NF4 = "model.quantize=nf4"
# Their files have a tensor for each expert, or one for all; and with biases and transposed, or with no gate.
KINDS = ["qwen3_moe", "gpt_oss", "nemotron_h"]


def write_job(family):
    base = families.save_model(Path("base").absolute(), family)
    lora = {"r": 4, "dropout": 0, "experts": True}
    return tiny.write_job(Path(), base, ROWS, VAL, lora=lora, train=TRAIN | {"shuffle": False, "epochs": 1}), base


def through_4_bits(model, tensors):
    """Rounds the experts and the named linear layers as bitsandbytes does."""
    functions = compat.bitsandbytes()
    for name, weight in model.named_parameters():
        if (weight.ndim == 3 and "experts" in name) or name in tensors:
            packed, state = functions.quantize_4bit(weight.data.flatten(0, -2), blocksize=64, quant_type="nf4")
            weight.data = functions.dequantize_4bit(packed, state).view(weight.shape)
    return model


@pytest.mark.parametrize("in_4_bits", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_it_trains_as_peft_does_and_keeps_no_stack_of_its_own(family, in_4_bits):
    job, base = write_job(family)
    session = sessions.fresh(job, *[NF4] * in_4_bits)
    model = session.trainer.model
    own = {weight.data_ptr() for weight in model.placement.weights.values()}
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        session.trainer.forward(sessions.examples(session.planned)[:1], grad_scale=1.0)
    shapes = [sorted(x.shape) for name, x, _ in model.matrices() if x.ndim == 3 and "conv" not in name]
    assert kept and shapes and not [x for x in kept if sorted(x.shape) in shapes and x.data_ptr() not in own]
    stacks = [name for name, weight in model.placement.weights.items() if "experts" in name and weight.ndim == 3]
    assert bool(stacks) != in_4_bits and model.sizes == session.planned.info.sizes and model.sizes.experts

    Path("start").mkdir()
    export_trained(model, session.config.trainer.model, Path("start"))
    peer = families.load(base, family)
    if in_4_bits:
        held = {name.replace(".base_layer", "") for name in model.placement.weights}
        through_4_bits(peer, dict(peer.named_parameters()).keys() - held)
    peer = PeftModel.from_pretrained(peer, "start", is_trainable=True)
    steps, expected = sessions.train(session), plain.train(peer, plain.encode(base, ROWS), **TRAIN)
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in steps] == pytest.approx([step[name] for step in expected], rel=2e-4)


@pytest.mark.parametrize("family", KINDS[:2])
def test_either_merge_of_4_bit_experts_has_its_validated_loss(cli, monkeypatch, family):
    job, base = write_job(family)
    reads, read = [], InFile.read
    monkeypatch.setattr(InFile, "read", lambda source: reads.append(source.name) or read(source))
    run, _ = sessions.finish(job, NF4, "train.batch_size=2")
    # To load it, to validate six steps of its dense merge, and perhaps to merge.
    assert max(map(reads.count, reads)) <= 3
    summary, note = read_json(run / "summary.json"), (run / "adapter/quantisation.json")
    for merge, loss in summary["merged_val_loss"].items():
        note.write_text(note.read_text().replace(f'into": "{read_json(note)["merge_into"]}', f'into": "{merge}'))
        merged = cli("merge", "--base-model", base, "--adapters", run / "adapter", "--output", merge, "--dtype=fp32")
        assert merged.returncode == 0, merged.stderr
        found = plain.score(families.load(merge, family), plain.encode(base, VAL))[0].item()
        assert found == pytest.approx(loss, abs=1e-4)
    assert len(set(summary["merged_val_loss"].values())) == 2


def test_experts_can_stay_dense_and_the_estimate_knows():
    job, _ = write_job("qwen3_moe")
    usual, dense = (sessions.plan(job, NF4, f"model.quantize_experts={each}") for each in (True, False))
    saved = dense.memory().parts["weights"] - usual.memory().parts["weights"]
    assert 0 < saved < 4 * usual.info.sizes.experts and dense.info.sizes.experts == 0
