"""The least that a TorchTrainer can do: start a local Ray, load a model on two workers, and take one step.

python -m benchmarks.bare_trainer MODEL FOLDER writes the time of that step's end into FOLDER/stepped.
"""

import sys
import time
from pathlib import Path

import ray.train
from ray.train.torch import TorchTrainer, prepare_model


def work(config):
    import torch
    from transformers import AutoModelForCausalLM

    model, tokens = prepare_model(AutoModelForCausalLM.from_pretrained(config["model"])), torch.arange(32)[None]
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    Path(config["folder"], "stepped").write_text(str(time.time()))


if __name__ == "__main__":
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    TorchTrainer(
        work,
        train_loop_config={"model": sys.argv[1], "folder": sys.argv[2]},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=sys.argv[2]),
    ).fit()
