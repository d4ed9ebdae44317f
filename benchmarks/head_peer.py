"""Trains a job of head_speed.py with transformers' Trainer or one of TRL's, and writes each step's time."""

import json
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from peft import get_peft_model

from benchmarks.peers import lora_config, read_arguments, train_and_report, training_arguments


def main():
    options, job = read_arguments()
    name, lora = job["model"]["name"], lora_config(job)
    rows = list(map(json.loads, Path(job["data"]["train"]["path"]).read_text().splitlines()))
    settings = training_arguments(options, job, job["train"]["batch_size"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<empty_output>")
    if "kto" in job:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        data = Dataset.from_list([{"prompt": x["prompt"], "completion": x["answer"], "label": x["good"]} for x in rows])
        given = {"train_dataset": data, "processing_class": tokenizer, "peft_config": lora}
        return train_and_report(trl.KTOTrainer(model, args=trl.KTOConfig(**settings), **given), options)
    labels, lora.task_type = sorted({each.get("target", "") for each in rows}), "SEQ_CLS"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32, num_labels=len(labels), pad_token_id=tokenizer.pad_token_id
    )
    if "classify" in job:
        data = Dataset.from_list([dict(tokenizer(x["prompt"]), label=labels.index(x["target"])) for x in rows])
        given = {"train_dataset": data, "processing_class": tokenizer}
        trainer = transformers.Trainer(get_peft_model(model, lora), transformers.TrainingArguments(**settings), **given)
    else:
        data = Dataset.from_list(rows).select_columns(["prompt", "chosen", "rejected"])
        given = {"train_dataset": data, "processing_class": tokenizer, "peft_config": lora}
        trainer = trl.RewardTrainer(model, trl.RewardConfig(**settings), **given)
    return train_and_report(trainer, options)


if __name__ == "__main__":
    main()
