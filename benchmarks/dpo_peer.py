"""Trains a benchmark job's pairs with TRL's DPOTrainer, in file order, and writes each step's loss and time."""

import time

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from benchmarks.peers import lora_config, read_arguments, train_and_report, training_arguments


class Timed(DPOTrainer):
    reference_seconds = 0

    def _precompute_ref_logps(self, *arguments, **options):
        started, result = time.perf_counter(), super()._precompute_ref_logps(*arguments, **options)
        self.reference_seconds += time.perf_counter() - started
        return result


def main():
    options, job = read_arguments("--precompute", "--compile")
    # In a folder, since TRL passes precomputed log-probabilities between its processes as a file beside the data.
    rows = Dataset.from_json(job["data"]["train"]["path"], cache_dir=str(options.result.parent))
    trainer = Timed(
        AutoModelForCausalLM.from_pretrained(job["model"]["name"], dtype=torch.float32),
        args=DPOConfig(
            **training_arguments(options, job, job["train"]["batch_size"]),
            train_sampling_strategy="sequential",
            precompute_ref_log_probs=options.precompute,
            torch_compile=options.compile,
            max_length=None,
        ),
        train_dataset=rows.select_columns(["prompt", "chosen", "rejected"]),
        processing_class=AutoTokenizer.from_pretrained(job["model"]["name"]),
        peft_config=lora_config(job),
    )
    train_and_report(trainer, options, lambda _: {"reference_seconds": trainer.reference_seconds})


if __name__ == "__main__":
    main()
