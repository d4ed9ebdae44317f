"""`truetune merge` beside PEFT on SmolLM2-360M-Instruct, and alone on a model ten times that size.

python -m benchmarks.merge_speed [--rounds 5]
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.whole_process import measure

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = {"hidden_size": 1920, "intermediate_size": 5120, "num_attention_heads": 30, "num_key_value_heads": 10}


def write_adapter(base, folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
        adapted = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    adapted.peft_config["default"].save_pretrained(folder)
    trained = {name.replace(".default", ""): each for name, each in adapted.named_parameters() if each.requires_grad}
    save_file(
        {name: torch.randn(each.shape) * 0.02 for name, each in trained.items()}, folder / "adapter_model.safetensors"
    )
    return folder


def write_large(base, folder):
    """In one file, so that memory can't be bounded by a shard."""
    config = AutoConfig.from_pretrained(base, num_hidden_layers=90, **LARGE)
    with torch.device("meta"):
        weights = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    save_file(
        {name: torch.randn(each.shape).mul_(0.1).bfloat16() for name, each in weights.items()},
        folder / "model.safetensors",
    )
    sizes = [each.numel() for each in weights.values()]
    return f"{sum(sizes) / 1e9:.1f}B, whose largest tensor is {max(sizes) * 4 // 2**20} MiB in fp32"


def ours(base, adapter, output):
    return measure("truetune", "merge", "--base-model", base, "--adapters", adapter, "--output", output, "--dtype=fp32")


def pefts(base, adapter, output):
    return measure("benchmarks.merge_peer", base, adapter, output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, base = (
        parser.parse_args().rounds,
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]),
    )
    with tempfile.TemporaryDirectory() as name:
        adapter, results = write_adapter(base, (folder := Path(name)) / "adapter"), {pefts: [], ours: []}
        for _ in range(rounds):
            for merge, runs in results.items():
                shutil.rmtree(folder / merge.__name__, ignore_errors=True)
                os.sync()
                runs.append(merge(base, adapter, folder / merge.__name__))
        torch.testing.assert_close(*(load_file(folder / merge.__name__ / "model.safetensors") for merge in results))
        size = write_large(base, folder / "large")
        write_adapter(folder / "large", folder / "large-adapter")
        os.sync()
        large = ours(folder / "large", folder / "large-adapter", folder / "large-merged")
    seconds = {merge: [each.seconds for each in runs] for merge, runs in results.items()}
    times = {merge: statistics.median(values) for merge, values in seconds.items()}
    peaks = {merge: max(each.peak_mib for each in runs) for merge, runs in results.items()}
    print("| merge | seconds, median (range) | ratio | peak MiB | ratio |\n| --- | --- | --- | --- | --- |")
    for merge, label in ((pefts, "PEFT"), (ours, "Truetune")):
        time = f"{times[merge]:.1f} ({min(seconds[merge]):.1f} to {max(seconds[merge]):.1f})"
        memory = f"{peaks[merge]} | {peaks[merge] / peaks[pefts]:.2f}"
        print(f"| {label}, 360M | {time} | {times[merge] / times[pefts]:.2f} | {memory} |")
    print(f"| Truetune, {size} | {large.seconds:.1f} | | {large.peak_mib} | |")
    if times[ours] > times[pefts] / 2 or peaks[ours] > peaks[pefts] / 3 or large.peak_mib > 2 * peaks[ours]:
        sys.exit(
            "Missed a target: half of PEFT's time and a third of its memory, which the model's size doesn't raise."
        )


if __name__ == "__main__":
    main()
