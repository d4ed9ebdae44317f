"""A hybrid's short rows in packs, beside the same rows one at a time in transformers' recurrent code, on one core.

python -m benchmarks.hybrid_speed [--rounds 3]

The model is four layers of Qwen3.5-0.8B's shape, with random weights. It has a sixth of that model's layers, and so is
given a sixth of its vocabulary. The rows have the lengths of E2E NLG's.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed import spread
from benchmarks.tables import row, table
from benchmarks.timed_runs import MODEL
from benchmarks.works import short_rows
from tests import core
from truetune.model.device import choose_device
from truetune.model.forward.obstacles import UNPACKED, UNSHARED
from truetune.model.forward.packed import PackedForward
from truetune.model.weights.loading import load_model

SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4, "vocab_size": 41386}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True}
SHAPE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
ROWS = 16
TARGET = 2


def examples():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pairs = [[tokenizer.encode(each[part]) for part in ("prompt", "target")] for each in short_rows()[:ROWS]]
    return core.examples_of([([n % SHAPE["vocab_size"] for n in a + b], len(a)) for a, b in pairs])


def tokens_per_second(model, device, path, pack):
    forward = PackedForward(model, device.without(["delta_rule", "convolution"]) if path == UNPACKED else device, path)
    for _ in range(3):  # the first prepares the weights, and the allocator settles in the second
        started = time.perf_counter()
        for some in forward.micro_batches(pack):
            forward(some, grad_scale=1.0).cross_entropy()
    seconds = time.perf_counter() - started
    forward.remove()
    return sum(len(each.tokens) for each in pack) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    pack, ratios = examples(), []
    table("precision", "packed, tokens/s", "one at a time", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("qwen3_5_text", **SHAPE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for precision in dict.fromkeys(["fp32", choose_device(False, "auto")[0].matmul_precision]):
            device = choose_device(False, precision)[0]
            model = load_model(core.files(Path(folder)), device, core.lora())
            rounds = [
                [tokens_per_second(model, device, path, pack) for path in (UNSHARED, UNPACKED)]
                for _ in range(options.rounds)
            ]
            ratios = [packed / alone for packed, alone in rounds]
            row(precision, *map(spread, zip(*rounds, strict=True)), spread(ratios, 2))
    if statistics.median(ratios) < TARGET:
        sys.exit(f"Packs are under {TARGET} times as fast.")


if __name__ == "__main__":
    main()
