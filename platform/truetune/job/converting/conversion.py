"""Converts a config: what Axolotl and LLaMA-Factory have in common, and the job's and the script's text."""

import io
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from truetune.errors import InputError, counted, printable, quote
from truetune.job.converting import axolotl, llama_factory
from truetune.job.converting.draft import Draft, as_section, is_on
from truetune.job.document import parse, read_text

TRAINERS = {"base_model": ("Axolotl", axolotl), "model_name_or_path": ("LLaMA-Factory", llama_factory)}
# The defaults of both, where ours differ.
DEFAULTS = {
    "data.pair_tokens": "whole",
    "train.lr_min_factor": 0,
    "train.weight_decay_on": "matrices",
    "train.seed": 42,
}


@dataclass(frozen=True)
class Converted:
    files: dict[str, bytes]  # the job, and then the script that imports its data
    report: list[str]


def convert(path: Path, gpus: int) -> Converted:
    try:
        values = parse(read_text(path), str(path)).values
    except InputError as error:  # YAML takes a password that starts with a star for an alias, and quotes it
        raise InputError(re.sub(r"(?<=undefined alias) .*(?=\)\. )", "", str(error))) from None
    found = [each for key, each in TRAINERS.items() if isinstance(values, dict) and key in values]
    if len(found) != 1:
        raise InputError(
            f"{path}: isn't a config of Axolotl, which has base_model, or of LLaMA-Factory, which has "
            "model_name_or_path. Name such a file."
        )
    [(title, trainer)], name = found, re.sub(r"[^\w.-]+", "-", path.stem)[:100].strip(".-") or "job"
    draft = Draft({}, {"name": name} | DEFAULTS)
    draft.theirs = draft.public(as_section(str(path), values))
    try:
        sections = trainer.convert(draft)
        _training(draft, trainer.BATCH_KEY, trainer.BATCH, gpus)
        commands = _data(draft, name, trainer.VAL_SIZE)
        draft.ours |= {"lora.dropout": 0} if "lora" in sections else {}
        draft.take_the_rest(sections)
        job = draft.job()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    report, text = list(_report(draft)), io.StringIO()
    text.write(f"# yaml-language-server: $schema=job.schema.json\n# From {quote(path.name)}, a config of {title}.\n")
    text.writelines(f"# {line}\n" for line in report)
    YAML().dump(job.model_dump(exclude_unset=True), text)
    script = ["#!/bin/sh", "set -e", *map(shlex.join, [*commands, ["truetune", "pin", f"jobs/{name}.yaml"]]), ""]
    files = {f"jobs/{name}.yaml": text.getvalue(), f"jobs/{name}-import.sh": "\n".join(script)}
    return Converted({file: content.encode(errors="replace") for file, content in files.items()}, report)


def _training(draft: Draft, batch_key: str, batch: int, gpus: int) -> None:
    each, accumulated = int(draft.number(batch_key, batch)), int(draft.number("gradient_accumulation_steps", 1))
    is_packed = any(is_on(draft.theirs.get(name)) for name in ("sample_packing", "packing"))
    accumulated = int(draft.number("batch_size", each * accumulated)) // max(each, 1)  # Axolotl's, for each device
    draft.carry("train.batch_size", each * accumulated * gpus, batch_key)
    draft.differences.append(
        f"train.batch_size is {each} a device * {accumulated} accumulated * {counted(gpus, 'GPU')} (--gpus)."
        + (
            " Under packing that counted packed sequences, and here it counts examples, so raise it."
            if is_packed
            else ""
        )
        + (" Under GRPO it counts prompts, so divide it by grpo.group_size." if "grpo.rewards" in draft.ours else "")
    )
    if draft.theirs.keys() & {"adam_beta1", "adam_beta2"}:
        draft.carry("train.betas", [draft.take("adam_beta1", 0.9), draft.take("adam_beta2", 0.999)], "adam_beta1")
    is_given = "warmup_steps" in draft.theirs and "warmup_ratio" not in draft.theirs
    if (steps := draft.number("warmup_steps", 0)) or is_given:  # which beats a ratio; below 1, it is one
        draft.take("warmup_ratio")
        del draft.ours["train.warmup_ratio"]
        draft.carry("train.warmup_ratio" if steps < 1 else "train.warmup_steps", steps, "warmup_steps")
        draft.differences += ["train.warmup_steps is cut to a fifth of the run."] if steps >= 1 else []
    draft.take_if("max_steps", "-1", "0")
    for name in ("optimizer", "optim"):
        draft.take_if(name, "adamw_torch", "adamw_torch_fused", "adamw_hf")
    for name in ("lr_scheduler", "lr_scheduler_type"):
        if draft.take_if(name, "constant_with_warmup"):
            draft.ours["train.lr_scheduler"] = "constant"
    is_fp16, is_bf16 = is_on(draft.take("fp16")), is_on(draft.take("bf16")) | is_on(draft.take("pure_bf16"))
    draft.ours |= {"train.precision": "fp16"} if is_fp16 and not is_bf16 else {}
    if any([is_on(draft.take(name)) for name in ("deepspeed", "fsdp", "fsdp_config", "fsdp_version")]):  # noqa: C419
        shards = "model.quantize" not in draft.ours
        draft.ours["cluster.shard"] = shards
        draft.differences.append(
            "DeepSpeed or FSDP became cluster.shard, which has no stages and no offloading."
            if shards
            else "Weights in 4 bits can't be sharded, so each GPU holds them all."
        )
    draft.ours |= {"cluster.workers": gpus, "cluster.gpus_per_worker": 1} if gpus > 1 else {}
    if "output_dir" in draft.theirs:
        draft.take("output_dir")
        draft.differences.append("The run goes to runs/ and its name, and output_dir stays as it is.")


def _data(draft: Draft, name: str, size_key: str) -> list[list[str]]:
    """Names the manifests in the job, and returns the commands that make them."""
    for each in [each for each in draft.imports if each.is_for_validation and "--split=test" in each.arguments]:
        draft.imports.remove(each)
        draft.drop("validation on", each.arguments[-1], "A test split is for `truetune eval`, and no job accepts it.")
    if all(each.is_for_validation for each in draft.imports):
        raise InputError("it names no data set to train on. Add one.")
    size, commands = draft.number(size_key, 0), []
    if size >= 1:
        draft.drop(size_key, size, "A tenth of the rows is held out. Change --val-fraction in the script.")
    manifests: dict[str, list[dict[str, Any]]] = {"train": [], "val": []}
    for number, each in enumerate(draft.imports, 1):
        splits = ["val"] if each.is_for_validation else ["train", "val"][: 1 + bool(size)]
        paths = [f"manifests/{name}-{number}-{split}.jsonl" for split in splits]
        flags = [f"{flag}={path}" for flag, path in zip(("--output", "--val-output"), paths, strict=False)]
        flags += [f"--val-fraction={size if size < 1 else 0.1}"] if len(paths) > 1 else []
        flags += [f"--id-prefix={number}-"] if len(draft.imports) > 1 else []
        commands.append(["truetune", "data", "import", *flags, *each.arguments])
        for split, path in zip(splits, paths, strict=True):
            manifests[split].append({"path": path})
    draft.ours |= {f"data.{split}": pins if pins[1:] else pins[0] for split, pins in manifests.items() if pins}
    return commands


def _report(draft: Draft) -> Iterator[str]:
    """Yields lines with no line break or control code in them, whatever the config's keys are."""
    groups = {
        "Not carried over:": [f"{setting}. {advice}" for setting, advice in draft.dropped.items()],
        "Carried over, with a difference:": draft.differences,
        "Not needed here:": [", ".join(draft.needless)] if draft.needless else [],
    }
    for title, lines in groups.items():
        yield from [title] if lines else []
        yield from (f"  {printable(line)}" for line in lines)
