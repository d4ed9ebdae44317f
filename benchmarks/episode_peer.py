"""Trains the job of episode_speed.py with TRL's GRPOTrainer, and writes each step's length and time."""

import json
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.episode_speed import look_up, varied
from benchmarks.peers import lora_config, read_arguments, train_and_report, training_arguments


def reward(completions, **_):
    return [varied(turns[-1].get("content") or "") for turns in completions]


def main():
    options, job = read_arguments()
    grpo, lines = job["grpo"], Path(job["data"]["train"]["path"]).read_bytes().splitlines()
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["name"])
    tokenizer.chat_template = (Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja").read_text()
    trainer = trl.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(job["model"]["name"], dtype=torch.float32),
        reward,
        trl.GRPOConfig(
            **training_arguments(options, job, job["train"]["batch_size"] * grpo["group_size"]),
            num_generations=grpo["group_size"],
            max_completion_length=grpo["max_new_tokens"],
            max_tool_calling_iterations=grpo["max_turns"] - 1,
            temperature=grpo["temperature"],
            shuffle_dataset=False,
        ),
        train_dataset=Dataset.from_list([{"prompt": json.loads(line)["prompt"]} for line in lines]),
        processing_class=tokenizer,
        peft_config=lora_config(job),
        tools=[look_up],
    )
    train_and_report(trainer, options, lambda steps: {"answer_lengths": [x["completions/mean_length"] for x in steps]})


if __name__ == "__main__":
    main()
