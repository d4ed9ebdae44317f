"""The settings that are LLaMA-Factory's own, and its defaults."""

import json
from pathlib import Path
from typing import Any

from truetune.errors import InputError, quote, refusing
from truetune.job.converting.draft import Draft, Import, as_section, as_text, is_on, source_flags
from truetune.job.converting.secrets import described
from truetune.job.document import read_text

LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "simpo": "simpo"}
DEFAULTS = {"data.max_seq_len": 2048, "train.learning_rate": 5e-5, "train.lr_scheduler": "linear", "train.epochs": 3}
DEFAULTS |= {"train.warmup_ratio": 0}
BATCH_KEY, BATCH, VAL_SIZE = "per_device_train_batch_size", 8, "val_size"


def convert(draft: Draft) -> set[str]:
    """Takes the settings that need more than another name. Returns the sections that the job has."""
    draft.ours |= DEFAULTS
    stage, kind, loss = (
        draft.take("stage", "sft"),
        draft.take("finetuning_type", "lora"),
        draft.take("pref_loss", "sigmoid"),
    )
    for value, known in (stage, ["pt", "sft", "dpo"]), (kind, ["lora", "full"]), (loss, list(LOSSES)):
        if value not in known:
            raise InputError(
                f"{described(value)} isn't one of Truetune's methods. In its place it has {', '.join(known)}."
            )
    if stage == "dpo":
        draft.ours["preference.loss"] = LOSSES[loss]
    if kind == "lora":
        draft.ours |= {"lora.r": int(rank := draft.number("lora_rank", 8)), "lora.alpha": 2 * rank}
    draft.take_if("lora_target", "all")
    if draft.theirs.get("quantization_bit") == "4" and draft.theirs.get("quantization_method", "bnb") == "bnb":
        draft.ours["model.quantize"] = "nf4"
        draft.take("quantization_bit")
        draft.take("quantization_method")
    if tokens := draft.take("add_special_tokens"):
        draft.carry("model.new_tokens", [each.strip() for each in str(tokens).split(",")], "add_special_tokens")
    if (thinks := draft.take("enable_thinking")) is not None:
        draft.ours["model.chat_template_kwargs"] = {"enable_thinking": is_on(thinks)}
    if "early_stopping_steps" in draft.theirs:
        draft.carry("train.patience", draft.take("early_stopping_steps"), "early_stopping_steps")
    draft.differences.append(
        "LLaMA-Factory truncates a row that is over cutoff_len, and Truetune refuses it. Raise data.max_seq_len, or "
        "set data.overlength to exclude."
    )
    folder = Path(as_text("dataset_dir", draft.take("dataset_dir", "data")))
    listed, shared = (
        _listed(folder),
        source_flags(draft.theirs, {"max_samples": "--limit", "default_system": "--system"}),
    )
    for key in ("dataset", "eval_dataset"):
        for name in filter(None, map(str.strip, as_text(key, draft.take(key, "")).split(","))):
            if name not in listed:
                raise InputError(f"{key}: {quote(name)} isn't in {folder / 'dataset_info.json'}. Add it there.")
            arguments = _import(draft, name, draft.public(as_section(name, listed[name]), name), folder, stage)
            if all(any(each.startswith("--system=") for each in flags) for flags in (shared, arguments)):
                draft.differences.append(f"{quote(name)} has a system column, so its rows don't get default_system.")
            draft.imports.append(Import([*shared, *arguments], key == "eval_dataset"))
    return {"lora"} & {kind} | ({"preference"} if stage == "dpo" else set())


def _listed(folder: Path) -> dict[str, Any]:
    path = folder / "dataset_info.json"
    if not path.is_file():
        raise InputError(f"{path}, which lists its data sets, isn't there. Run this where you run LLaMA-Factory.")
    with refusing(f"{path} isn't valid JSON", "Correct it.", ValueError, RecursionError):
        return as_section(str(path), json.loads(read_text(path).removeprefix("\ufeff")))


def _import(draft: Draft, name: str, entry: dict[str, Any], folder: Path, stage: str) -> list[str]:
    """Returns the arguments that import one data set."""
    hub, file = entry.pop("hf_hub_url", None), entry.pop("file_name", None)
    if not (hub or file):
        raise InputError(
            f"the data set {quote(name)} has neither a file_name nor an hf_hub_url. Download it, and add one."
        )
    flags, columns = (
        source_flags(entry, {"subset": "--subset", "split": "--split"}),
        as_section(name, entry.pop("columns", {})),
    )
    is_alpaca, is_ranked = entry.pop("formatting", "alpaca") == "alpaca", entry.pop("ranking", False)
    is_usual = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}.items() >= {
        key: value for key, value in columns.items() if key != "system"
    }.items()
    if is_alpaca:
        asked = [columns.pop("prompt", "instruction"), *filter(None, [columns.pop("query", None)])]
        prompt = "\\n".join(f"{{{each}}}" for each in asked)
    else:
        prompt = str(columns.pop("messages", "conversations"))
    if is_alpaca and len(asked) == 1 and (stage == "pt" or is_ranked or not is_usual):
        draft.differences.append(f"Of {quote(name)}, only {quote(asked[0])} is the prompt, and no `input` column.")
    if stage == "pt":
        flags.append(f"--text={prompt}")
    elif is_ranked:
        flags += [
            "--chat",
            f"--prompt={prompt}",
            *source_flags(columns, {"chosen": "--chosen", "rejected": "--rejected"}),
        ]
    elif not is_alpaca:
        flags.append(f"--messages={prompt}")
    elif is_usual:  # `data import` knows these columns, and leaves an empty input out
        flags, columns = [*flags, "--chat"], {key: columns[key] for key in columns.keys() & {"system"}}
    else:
        flags += ["--chat", f"--prompt={prompt}", f"--target={columns.pop('response', 'output')}"]
    if (system := columns.pop("system", None)) and stage != "pt":
        flags.append(f"--system={{{system}}}")
    left = {f"columns.{key}": value for key, value in columns.items() if (key, value) != ("tools", "tools")}
    for key, value in (left | entry).items():
        if key not in ("ms_hub_url", "om_hub_url") and not (key == "tags" and _has_usual_tags(value)):
            draft.drop(f"{name}.{key}", value, "See `truetune data import --help`.")
    return [*flags, "--", as_text(name, hub) if hub else str(folder / as_text(name, file))]


def _has_usual_tags(tags: Any) -> bool:
    usual = "from value role content human user gpt assistant system observation tool function_call".split()
    return isinstance(tags, dict) and all(each in usual for each in tags.values())
