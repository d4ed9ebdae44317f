"""What the scripts that train a benchmark's job with TRL share: their arguments, settings and result file."""

import argparse
import json
import os
import resource
import time
from pathlib import Path

from peft import LoraConfig
from transformers import TrainerCallback


class Clock(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def read_arguments(*switches):
    """Returns the command line's options and the job that they name."""
    parser = argparse.ArgumentParser()
    parser.add_argument("job", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--micro-batch", type=int, default=1)
    for switch in switches:
        parser.add_argument(switch, action="store_true")
    options = parser.parse_args()
    return options, json.loads(options.job.read_text())


def training_arguments(options, job, sequences_per_step):
    return {
        "output_dir": str(options.result.with_suffix("")),
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": sequences_per_step // (options.micro_batch * int(os.getenv("WORLD_SIZE", 1))),
        "num_train_epochs": 1,
        "learning_rate": job["train"]["learning_rate"],
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": job["train"].get("activation_checkpointing", False),
        "ddp_find_unused_parameters": False,
        "use_cpu": True,
        "bf16": job["train"]["precision"] == "bf16",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def lora_config(job):
    if lora := job["lora"]:
        dropout = lora["dropout"]
        return LoraConfig(r=lora["r"], lora_alpha=lora["alpha"], lora_dropout=dropout, target_modules="all-linear")
    return None


def train_and_report(trainer, options, more=lambda steps: {}):
    """Trains, and writes each step's loss and time, with whatever `more` takes from the logged steps."""
    trainer.add_callback(clock := Clock())
    trainer.train()
    if trainer.is_world_process_zero():
        steps = [entry for entry in trainer.state.log_history if "loss" in entry]
        result = {
            "losses": [step["loss"] for step in steps],
            "tokens": [step.get("num_tokens", 0) for step in steps],
            "ends": clock.ends,
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }
        options.result.write_text(json.dumps(result | more(steps)))
