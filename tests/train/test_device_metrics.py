"""The FLOPs behind `mfu`, against torch's own count of a plain pass."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests import sessions, tiny
from truetune.train.device_metrics import Cost, peak_flops


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("llama", {"r": 4}), ("gpt2", None)])
def test_a_steps_cost_is_what_torch_counts(tmp_path, model_of, family, lora):
    job = tiny.write_job(tmp_path, model_of(family), tiny.rows(1), lora=lora)
    session = sessions.fresh(job, recorded=sessions.EAGER)
    loaded, [step] = session.trainer.model, session.planned_steps("train")
    [example] = [example for pack in step.packs for example in pack.examples]
    inputs = loaded.module.get_input_embeddings()(torch.tensor(example.tokens[None, :-1], dtype=torch.int64))
    with FlopCounterMode(display=False) as counter:
        output = loaded.module(inputs_embeds=inputs.detach().requires_grad_(), logits_to_keep=step.supervised)
        output.logits.sum().backward()
    cost, length = Cost.of(loaded), len(example.tokens) - 1
    masked = cost.per_pair * length * (length - 1) // 2  # eager attention computes these too
    assert cost.of_step(step) + masked == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize(
    ("gpu", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "fp32", None),
        ("NVIDIA A100-SXM4-40GB", "fp16", 312),
        ("NVIDIA A10G", "bf16", None),
        ("NVIDIA L40", "bf16", None),
    ],
)
def test_a_gpu_is_known_by_its_whole_name(gpu, precision, tflops):
    assert peak_flops(gpu, precision) == (tflops and tflops * 1e12)
