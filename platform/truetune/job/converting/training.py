"""The settings that the three trainers share, most of them through transformers' Trainer and PEFT."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from truetune.errors import counted
from truetune.job.converting.draft import Draft, is_on
from truetune.job.other_names import SAME

# The defaults of all three, where ours differ.
DEFAULTS = {
    "data.pair_tokens": "whole",
    "train.lr_min_factor": 0,
    "train.weight_decay_on": "matrices",
    "train.seed": 42,
}
TRANSFORMERS_DEFAULTS = {
    "train.learning_rate": 5e-5,
    "train.lr_scheduler": "linear",
    "train.epochs": 3,
    "train.warmup_ratio": 0,
}
NO_TRUNCATION = (
    "A row that is too long isn't truncated, and stops the job. Raise data.max_seq_len, or set data.overlength to "
    "exclude."
)
WINDOWS = "A text that is too long isn't truncated, but cut into windows that are all learned."


def convert(draft: Draft, sections: set[str], gpus: int) -> None:
    gpus = int(draft.number("num_processes", gpus))  # TRL's command passes it to the launcher
    _batch(draft, gpus)
    _length(draft)
    _schedule(draft)
    _optimizer(draft)
    _best_step(draft)
    _devices(draft, gpus)
    if "lora" in sections:
        draft.ours.setdefault("lora.dropout", 0)
    if "preference.sft_weight" in draft.ours or (
        "preference" in sections and any(is_on(draft.theirs.get(name)) for name in ("pref_ftx", "rpo_alpha"))
    ):
        draft.note("preference.sft_weight weighs a mean over the step's tokens, and not over each micro-batch or pair.")
    if draft.take("output_dir"):
        draft.note("The run goes to runs/ and its name, and output_dir stays as it is.")


def turn_dropout_off(draft: Draft, has_lora: bool) -> None:
    """Does as the preference trainers do, which turn LoRA's dropout off whatever the config says."""
    if has_lora:
        draft.ours["lora.dropout"] = 0
        draft.needless += ["lora_dropout"] if draft.take("lora_dropout") else []


def continue_adapter(draft: Draft, adapter: Any, origin: str) -> None:
    """Goes on from an adapter. As in PEFT, its own config counts, and the LoRA settings of the trainer's don't."""
    draft.carry("model.adapter", adapter, origin)
    if "lora.dropout" not in draft.ours:
        saved = saved_config(adapter, "adapter_config.json")
        draft.carry("lora.dropout", saved.get("lora_dropout", draft.theirs.get("lora_dropout", 0)), "lora_dropout")
        if not saved:
            draft.note("The adapter isn't on this machine, so set lora.dropout to that in its adapter_config.json.")
    for name in [name for name in draft.theirs if SAME.get(name, "").startswith("lora.")]:
        draft.take(name)
        draft.needless.append(name)


def saved_config(folder: Any, name: str) -> dict[str, Any]:
    """Returns a JSON file of a model or an adapter, or nothing if that isn't a folder on this machine."""
    with suppress(OSError, ValueError):
        if isinstance(values := json.loads(Path(str(folder), name).read_bytes()), dict):
            return values
    return {}


def _batch(draft: Draft, gpus: int) -> None:
    """Axolotl's converter has set micro_batch_size, and its batch_size is for each device."""
    key = "micro_batch_size" if "micro_batch_size" in draft.theirs else "per_device_train_batch_size"
    each, accumulated = int(draft.number(key, 8)), int(draft.number("gradient_accumulation_steps", 1))
    accumulated = int(draft.number("batch_size", each * accumulated)) // max(each, 1)
    size, text = (
        each * accumulated * gpus,
        f"{each} a device * {accumulated} accumulated * {counted(gpus, 'GPU')} (--gpus)",
    )
    divisors = {name: int(draft.number(name, 1)) for name in ("context_parallel_size", "tensor_parallel_size")}
    for name, divisor in divisors.items():
        if divisor > 1 and gpus % divisor:
            draft.refuse(name, divisor, "So many GPUs share each example. Pass a multiple of it as --gpus.")
        elif divisor > 1:
            size, text = size // divisor, f"{text} / {divisor} ({name})"
    if "grpo.rewards" in draft.ours:  # theirs counts answers, and ours prompts
        draft.carry("grpo.group_size", group := int(draft.number("num_generations", 8)), "num_generations")
        if not group or size % group:
            draft.refuse("num_generations", group, f"It must divide the batch of {size}. Is --gpus right?")
        else:
            size, text = size // group, f"{text} / {group} answers to a prompt"
    draft.carry("train.batch_size", size, key)
    is_packed = any(is_on(draft.theirs.get(name)) for name in ("sample_packing", "packing", "neat_packing"))
    packed = " Under packing that counted packed sequences, and here it counts examples, so raise it."
    draft.note(f"train.batch_size is {text}.{packed if is_packed else ''}")


def _length(draft: Draft) -> None:
    draft.take_if("max_steps", "-1", "0")
    for name in ("num_train_epochs", "num_epochs"):
        if name not in draft.theirs:
            continue
        epochs = draft.number(name, 1)
        if epochs.is_integer():
            draft.carry("train.epochs", int(epochs), name)
        elif "max_steps" in draft.theirs:
            draft.needless.append(name)
        else:
            draft.ours |= {"train.epochs": 1, "data.train.repeat": epochs}
            draft.note(
                f"{epochs:g} epochs became one, with a `repeat` of {epochs:g}: as many examples, in another order."
            )
    if draft.take_if("train_sampling_strategy", "sequential"):
        draft.ours["train.shuffle"] = False
    draft.take_if("train_sampling_strategy", "random", "group_by_length")


def _schedule(draft: Draft) -> None:
    for name in ("lr_scheduler", "lr_scheduler_type"):
        if draft.take_if(name, "constant_with_warmup"):
            draft.ours["train.lr_scheduler"] = "constant"
        elif draft.theirs.get(name) == "constant":  # which has no warm-up in transformers
            draft.needless += [key for key in ("warmup_steps", "warmup_ratio") if draft.take(key)]
            draft.ours["train.warmup_ratio"] = 0
        elif draft.theirs.get(name) == "cosine_with_min_lr":
            arguments = draft.theirs.get("lr_scheduler_kwargs")
            if isinstance(arguments, dict) and list(arguments) == ["min_lr_rate"]:
                draft.carry("train.lr_min_factor", draft.take("lr_scheduler_kwargs")["min_lr_rate"], "min_lr_rate")
                draft.theirs[name] = "cosine"
    is_given = "warmup_steps" in draft.theirs and "warmup_ratio" not in draft.theirs
    if (steps := draft.number("warmup_steps", 0)) or is_given:  # which beats a ratio; below 1, it is one
        draft.take("warmup_ratio")
        del draft.ours["train.warmup_ratio"]
        length = str(draft.theirs.get("max_steps"))
        if length.isdigit() and max(1, int(length) // 5) < steps < int(length):  # as a ratio, it isn't cut
            steps = (steps - 0.5) / int(length)  # which is rounded up
        draft.carry("train.warmup_ratio" if steps < 1 else "train.warmup_steps", steps, "warmup_steps")
        draft.differences += ["train.warmup_steps is cut to a fifth of the run."] if steps >= 1 else []


def _optimizer(draft: Draft) -> None:
    if draft.theirs.keys() & {"adam_beta1", "adam_beta2"}:
        draft.carry("train.betas", [draft.take("adam_beta1", 0.9), draft.take("adam_beta2", 0.999)], "adam_beta1")
    for name in ("optimizer", "optim"):
        optimizer = draft.take(name, "adamw_torch")
        if not re.fullmatch(r"(paged_)?adamw_(torch(_fused)?|hf|apex_fused|(bnb_|torch_)?(4|8|32)bit)", str(optimizer)):
            draft.refuse(name, optimizer, "The optimizer is always AdamW. Delete it to train with that.")
        elif re.search("[48]bit", optimizer):
            draft.note(f"{optimizer} became AdamW with its state in fp32, which takes more memory.")


def _best_step(draft: Draft) -> None:
    for name in ("early_stopping_patience", "early_stopping_steps"):
        if name in draft.theirs:
            draft.carry("train.patience", draft.take(name), name)
    if is_on(draft.take("load_best_model_at_end")):
        draft.carry("train.keep", "best", "load_best_model_at_end")
    elif "train.patience" in draft.ours:
        draft.ours.setdefault("train.keep", "last")
    metric, is_greater = draft.take("metric_for_best_model", "loss"), is_on(draft.take("greater_is_better"))
    if not draft.selects:
        return
    if metric not in ("loss", "eval_loss") or is_greater:
        draft.refuse(
            "metric_for_best_model", metric, "Delete it and greater_is_better, and set the job's train.best_by."
        )
    if "eval_steps" not in draft.theirs and (count := draft.take("evals_per_epoch", "1")) != "1":
        draft.refuse("evals_per_epoch", count, "The validations decide which step is kept. Give eval_steps instead.")


def _devices(draft: Draft, gpus: int) -> None:
    is_fp16 = [name for name in ("fp16", "float16") if is_on(draft.take(name))]
    asked = [draft.take(name) for name in ("bf16", "pure_bf16", "bfloat16")]
    if is_fp16 and not any(map(is_on, asked)):
        draft.ours["train.precision"] = "fp16"
    elif asked[0] is not None and not any(map(is_on, asked)):
        draft.ours["train.precision"] = "fp32"
    draft.take_if("accelerate_config", "single_gpu", "multi_gpu")
    if draft.take_if("accelerate_config", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"):
        draft.theirs["fsdp"] = "true"
    if [name for name in list(draft.theirs) if re.fullmatch(r"deepspeed|fsdp\w*", name) and is_on(draft.take(name))]:
        shards = "model.quantize" not in draft.ours
        draft.ours["cluster.shard"] = shards
        draft.note(
            "DeepSpeed or FSDP became cluster.shard, which has no stages and no offloading."
            if shards
            else "Weights in 4 bits can't be sharded, so each GPU holds them all."
        )
    draft.ours |= {"cluster.workers": gpus, "cluster.gpus_per_worker": 1} if gpus > 1 else {}
