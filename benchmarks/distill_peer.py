"""One of torchrun's processes in a plain distillation loop: transformers, PEFT, and both models' full logits."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import plain


def main(job, result):
    dist.init_process_group("gloo")
    rank, workers = dist.get_rank(), dist.get_world_size()
    names = job["model"]["name"], job["distill"]["teacher"]["name"]
    student, teacher = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
    torch.manual_seed(0)
    student = get_peft_model(student, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, job["train"]["learning_rate"], weight_decay=0, fused=True)
    rows = list(map(json.loads, Path(job["data"]["train"]["path"]).read_bytes().splitlines()))
    examples, size = plain.encode(names[0], rows), job["train"]["batch_size"]
    temperature, alpha = job["distill"]["temperature"], job["distill"]["alpha"]
    losses, seen, ends = [], [0], []
    for first in range(0, len(examples), size):
        batch, total = examples[first : first + size], torch.zeros(1)
        supervised = sum(len(tokens) - start for tokens, start in batch)
        # One example a pass, so there is no padding, dealt so that the processes have like shares.
        ordered = sorted(batch, key=lambda example: len(example[0]))
        for tokens, start in ordered[rank :: 2 * workers] + ordered[2 * workers - 1 - rank :: 2 * workers]:
            inputs = torch.tensor([tokens])
            with torch.no_grad():
                taught = teacher(inputs, use_cache=False).logits[0, start - 1 : -1]
            logits = student(inputs, use_cache=False).logits[0, start - 1 : -1]
            soft = (F.log_softmax(each / temperature, -1) for each in (logits, taught))
            loss = alpha * temperature**2 * F.kl_div(*soft, reduction="sum", log_target=True)
            loss = (loss + (1 - alpha) * F.cross_entropy(logits, inputs[0, start:], reduction="sum")) / supervised
            loss.backward()
            total += loss.detach()
        dist.all_reduce(flat := torch.cat([total, *(weight.grad.flatten() for weight in weights)]))
        for weight, grad in zip(weights, flat[1:].split([weight.numel() for weight in weights]), strict=True):
            weight.grad = grad.view_as(weight)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(flat[0].item())
        seen.append(seen[-1] + sum(len(tokens) for tokens, _ in batch))
        ends.append(time.perf_counter())
    dist.all_reduce(peak := torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024), dist.ReduceOp.MAX)
    if rank == 0:
        result.write_text(json.dumps({"losses": losses, "tokens": seen[1:], "ends": ends, "peak_mb": int(peak)}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
