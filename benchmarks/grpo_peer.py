"""Trains a benchmark job's prompts with TRL's GRPOTrainer, in file order, and writes each step's length and time."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from benchmarks.grpo_speed import digits
from benchmarks.peers import lora_config, read_arguments, train_and_report, training_arguments


def reward(completions, **_):
    return [digits(each) for each in completions]


def main():
    options, job = read_arguments()
    grpo, lines = job["grpo"], Path(job["data"]["train"]["path"]).read_bytes().splitlines()
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(job["model"]["name"], dtype=torch.float32),
        reward,
        GRPOConfig(
            **training_arguments(options, job, job["train"]["batch_size"] * grpo["group_size"]),
            num_generations=grpo["group_size"],
            max_completion_length=grpo["max_new_tokens"],
            shuffle_dataset=False,
        ),
        train_dataset=Dataset.from_list([{"prompt": json.loads(line)["prompt"]} for line in lines]),
        processing_class=AutoTokenizer.from_pretrained(job["model"]["name"]),
        peft_config=lora_config(job),
    )
    train_and_report(trainer, options, lambda steps: {"answer_lengths": [x["completions/mean_length"] for x in steps]})


if __name__ == "__main__":
    main()
