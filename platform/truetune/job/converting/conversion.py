"""Converts a config: finds its trainer, and writes the job, the import script and the report."""

import io
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from truetune.errors import InputError, printable, quote
from truetune.job.converting import axolotl, llama_factory, training, trl
from truetune.job.converting.draft import Draft, as_section
from truetune.job.document import parse, read_text

LLAMA_FACTORY_KEYS = {"stage", "finetuning_type", "dataset", "template", "cutoff_len", "dataset_dir"}


@dataclass(frozen=True)
class Converted:
    files: dict[str, bytes]  # the job, the script that imports its data, and any file that the job names
    report: list[str]


def convert(path: Path, gpus: int, columns_of: trl.ColumnsOf) -> Converted:
    values = parse(read_text(path), str(path), may_hold_secrets=True).values
    title, name = _trainer(path, values), re.sub(r"[^\w.-]+", "-", path.stem)[:100].strip(".-") or "job"
    draft = Draft({}, name, {"name": name} | training.DEFAULTS)
    draft.theirs = draft.public(as_section(str(path), values))
    try:
        if title == "TRL":
            sections = trl.convert(draft, columns_of)
        else:
            sections = (axolotl if title == "Axolotl" else llama_factory).convert(draft)
        training.convert(draft, sections, gpus)
        commands = [*_data(draft), *draft.commands]
        draft.take_the_rest(sections)
        job = draft.job()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    report, text = list(_report(draft)), io.StringIO()
    text.write(f"# yaml-language-server: $schema=job.schema.json\n# From {quote(path.name)}, a config of {title}.\n")
    text.writelines(f"# {line}\n" for line in report)
    YAML().dump(job.model_dump(exclude_unset=True), text)
    script = ["#!/bin/sh", "set -e", *map(shlex.join, [*commands, ["truetune", "pin", f"jobs/{name}.yaml"]]), ""]
    files = {f"jobs/{name}.yaml": text.getvalue(), f"jobs/{name}-import.sh": "\n".join(script)} | draft.files
    return Converted({file: content.encode(errors="replace") for file, content in files.items()}, report)


def _trainer(path: Path, values: Any) -> str:
    keys = set(values) if isinstance(values, dict) else set()
    if "base_model" in keys and "model_name_or_path" not in keys:
        return "Axolotl"
    if "model_name_or_path" in keys and "base_model" not in keys:
        if not keys & LLAMA_FACTORY_KEYS:
            return "TRL"
        if "dataset" not in keys and keys & {"export_dir", "infer_backend"}:
            raise InputError(f"{path}: isn't a training config, but one for export or inference. Name one that trains.")
        return "LLaMA-Factory"
    if {"model", "train_dataset"} <= keys:
        raise InputError(
            f"{path}: has `model` and `train_dataset`, as a config of LLaMA-Factory's v1 trainer does, and those "
            "aren't converted. Name one with model_name_or_path, or write the job by hand."
        )
    raise InputError(
        f"{path}: isn't a config of Axolotl, which has base_model, or of TRL or LLaMA-Factory, which have "
        "model_name_or_path. Name such a file."
    )


def _data(draft: Draft) -> list[list[str]]:
    """Names the manifests in the job, and returns the commands that make them."""
    for each in [each for each in draft.imports if each.is_for_validation and "--split=test" in each.arguments]:
        draft.imports.remove(each)
        reason = "A test split is for `truetune eval`, and no job accepts it."
        if draft.selects:
            draft.refuse("validation on", each.arguments[-1], f"{reason} Choose the best step on another split.")
        else:
            draft.leave_out("validation on", each.arguments[-1], reason)
    if all(each.is_for_validation for each in draft.imports):
        if "dataset_mixture" in draft.theirs:
            raise InputError("dataset_mixture is no key of TRL's own. In a copy, list its data sets under `datasets`.")
        raise InputError("it names no data set to train on. Add one.")
    (size_key, size), name, commands = draft.val_size, draft.name, []
    if size >= 1:
        draft.refuse(size_key, f"{size:g}", "Give the share of the rows to hold out, such as 0.05.")
    elif size:
        draft.note(f"{size_key} holds out about as many rows, but other ones.")
    repeat = {"repeat": draft.ours.pop("data.train.repeat")} if "data.train.repeat" in draft.ours else {}
    manifests: dict[str, list[dict[str, Any]]] = {"train": [], "val": []}
    for number, each in enumerate(draft.imports, 1):
        splits = ["val"] if each.is_for_validation else ["train", "val"][: 1 + bool(size)]
        paths = [f"manifests/{name}-{number}-{split}.jsonl" for split in splits]
        flags = [f"{flag}={path}" for flag, path in zip(("--output", "--val-output"), paths, strict=False)]
        flags += [f"--val-fraction={size}"] if len(paths) > 1 else []
        flags += [f"--id-prefix={number}-"] if len(draft.imports) > 1 else []
        named = {argument.partition("=")[0] for argument in each.arguments}
        if not named & {"--chat", "--messages", "--text", "--system"}:
            flags.append("--separator=")  # the other trainers put nothing between a prompt and its target
        is_named_as_test = re.search(r"(test|eval)[^/]*\.\w+$", each.arguments[-1], re.I)
        if each.is_for_validation and is_named_as_test and "--split" not in named:
            flags.append("--split=validation")
        commands.append(["truetune", "data", "import", *flags, *each.arguments])
        for split, path in zip(splits, paths, strict=True):
            manifests[split].append({"path": path} | (repeat if split == "train" else {}))
    draft.ours |= {f"data.{split}": pins if pins[1:] else pins[0] for split, pins in manifests.items() if pins}
    return commands


def _report(draft: Draft) -> Iterator[str]:
    """Yields lines with no line break or control code in them, whatever the config's keys are."""
    groups = {
        "Not carried over:": [f"{setting}. {advice}" for setting, advice in draft.left_out.items()],
        "Carried over, with a difference:": draft.differences,
        "Not needed here:": [", ".join(draft.needless)] if draft.needless else [],
    }
    for title, lines in groups.items():
        yield from [title] if lines else []
        yield from (f"  {printable(line)}" for line in lines)
