"""Trains a benchmark job's rows with images with TRL's SFTTrainer, and writes each step's loss and time."""

import json
from pathlib import Path

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from benchmarks.peers import read_arguments, train_and_report, training_arguments


def as_trl(row, folder):
    question, answer = row["messages"]
    image, text = question["content"]
    prompt = [{"role": "user", "content": text["text"]}]
    return {"prompt": prompt, "completion": [answer], "images": [str(folder / image["path"])]}


def main():
    options, job = read_arguments()
    manifest, name, lora = Path(job["data"]["train"]["path"]), job["model"]["name"], job["lora"]
    rows = [as_trl(json.loads(line), manifest.parent) for line in manifest.read_bytes().splitlines()]
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32),
        args=SFTConfig(**training_arguments(options, job, job["train"]["batch_size"]), max_length=None, max_steps=4),
        train_dataset=Dataset.from_list(rows).cast_column("images", List(Image())),
        processing_class=AutoProcessor.from_pretrained(name, **job["model"]["processor_kwargs"]),
        peft_config=LoraConfig(r=lora["r"], lora_alpha=lora["alpha"], target_modules=r".*text_model.*_proj"),
    )
    train_and_report(trainer, options)


if __name__ == "__main__":
    main()
