"""Trains a benchmark job's examples with TRL, in file order, and writes each step's loss and time."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from benchmarks.peers import lora_config, read_arguments, train_and_report, training_arguments
from truetune import compat


def main():
    options, job = read_arguments("--compile", "--padding-free", "--nf4")
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["name"])
    examples = []
    for row in map(json.loads, Path(job["data"]["train"]["path"]).read_bytes().splitlines()):
        prompt, target = (tokenizer.encode(row[name], add_special_tokens=False) for name in ("prompt", "target"))
        target.append(tokenizer.eos_token_id)
        examples.append({"input_ids": prompt + target, "labels": [-100] * len(prompt) + target})

    arguments = training_arguments(options, job, job["train"]["batch_size"])
    loading = {"dtype": torch.bfloat16 if arguments["bf16"] else torch.float32}
    compat.bitsandbytes()  # which PEFT imports, and which would go to the hub
    if options.nf4:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
        loading |= {"quantization_config": nf4, "device_map": "cpu"}
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(job["model"]["name"], **loading),
        SFTConfig(
            **arguments,
            train_sampling_strategy="sequential",
            torch_compile=options.compile,
            padding_free=options.padding_free,
            max_length=None,
        ),
        train_dataset=Dataset.from_list(examples),
        processing_class=tokenizer,
        peft_config=lora_config(job),
    )
    train_and_report(trainer, options)


if __name__ == "__main__":
    main()
