"""The settings that are LLaMA-Factory's own, and its defaults."""

import json
from pathlib import Path
from typing import Any

from truetune.errors import InputError, quote, refusing
from truetune.job.converting import chat_templates, training
from truetune.job.converting.draft import (
    UNCONVERTED,
    Draft,
    Import,
    as_section,
    as_text,
    is_on,
    refuse_the_rest,
    source_flags,
)
from truetune.job.converting.secrets import described
from truetune.job.document import read_text

LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "simpo": "simpo"}
DEFAULTS = training.TRANSFORMERS_DEFAULTS | {"data.max_seq_len": 2048}
# Where a data set has no `columns`. Where it has, a column that isn't named there isn't read.
USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}


def convert(draft: Draft) -> set[str]:
    """Takes the settings that need more than another name. Returns the sections that the job has."""
    draft.ours |= DEFAULTS
    stage, kind, loss = (
        draft.take("stage", "sft"),
        draft.take("finetuning_type", "lora"),
        draft.take("pref_loss", "sigmoid"),
    )
    for key, value, known in (
        ("stage", stage, ["pt", "sft", "dpo"]),
        ("finetuning_type", kind, ["lora", "full"]),
        ("pref_loss", loss, list(LOSSES)),
    ):
        if value not in known:
            raise InputError(
                f"{key}: {described(value)} isn't one that is converted. Those are {', '.join(known)}. {UNCONVERTED}"
            )
    draft.require("do_train", "true", "true", "A job always trains.")
    draft.val_size = "val_size", draft.number("val_size", 0)
    if stage == "dpo":
        draft.ours |= {"preference.loss": LOSSES[loss], "preference.beta": 0.1}
        training.turn_dropout_off(draft, kind == "lora")
    if stage == "pt":
        draft.require("packing", "true", "false", "It joins texts so that they see each other, and here none does.")
        draft.note(training.WINDOWS)
    else:
        if is_on(draft.theirs.get("packing")) and not is_on(draft.theirs.get("neat_packing")):
            draft.require("neat_packing", "false", "true", "Here packed examples never see each other.")
        draft.note(training.NO_TRUNCATION)
    if draft.theirs.get("quantization_bit") == "4" and draft.theirs.get("quantization_method", "bnb") == "bnb":
        draft.ours["model.quantize"] = "nf4"
        draft.take("quantization_bit")
        draft.take("quantization_method")
    if kind == "lora":
        _lora(draft, needs_reference=stage == "dpo" and loss != "simpo")
    if is_on(draft.take("disable_shuffling")):
        draft.ours["train.shuffle"] = False
    if tokens := draft.take("add_special_tokens"):
        draft.carry("model.new_tokens", [each.strip() for each in str(tokens).split(",")], "add_special_tokens")
    if (thinks := draft.take("enable_thinking")) is not None:
        draft.ours["model.chat_template_kwargs"] = {"enable_thinking": is_on(thinks)}
    if "early_stopping_steps" in draft.theirs:
        draft.carry("train.patience", draft.take("early_stopping_steps"), "early_stopping_steps")
    system = None
    if (template := draft.take("template")) and stage != "pt":
        system = chat_templates.carry(draft, "template", template, draft.theirs.get("model_name_or_path"))
    if system:
        draft.theirs.setdefault("default_system", system)
    folder = Path(as_text("dataset_dir", draft.take("dataset_dir", "data")))
    if str(folder).startswith(("REMOTE:", "ONLINE")):
        raise InputError("dataset_dir: it names the hub. Download dataset_info.json, and name its folder.")
    listed = _listed(folder)
    shared = source_flags(draft.theirs, {"max_samples": "--limit", "default_system": "--system"})
    shared = [flag for flag in shared if stage != "pt" or not flag.startswith("--system=")]
    for key in ("dataset", "eval_dataset"):
        for name in filter(None, map(str.strip, as_text(key, draft.take(key, "")).split(","))):
            if name not in listed:
                raise InputError(f"{key}: {quote(name)} isn't in {folder / 'dataset_info.json'}. Add it there.")
            arguments = _import(draft, name, draft.public(as_section(name, listed[name]), name), folder, stage)
            if all(any(each.startswith("--system=") for each in flags) for flags in (shared, arguments)):
                draft.note(f"{quote(name)} has a system column, and a row that leaves it empty gets no default.")
            draft.imports.append(Import([*shared, *arguments], key == "eval_dataset"))
    _history(draft)
    return {"lora"} & {kind} | ({"preference"} if stage == "dpo" else set())


def _history(draft: Draft) -> None:
    """Beside named columns, `data import` makes a history mere context, as mask_history does for every data set."""
    flags = [
        {flag if flag == "--ignore=history" else flag.partition("=")[0] for flag in each.arguments}
        for each in draft.imports
    ]
    if not any("--target" in each and "--ignore=history" not in each for each in flags):
        return
    if any("--messages" in each for each in flags):
        draft.refuse("columns.history", "history", "It can't be mixed with ShareGPT's. Store its rows in that format.")
    else:
        draft.require("mask_history", "false", "true", "The answers in a `history` column aren't learned here.")


def _lora(draft: Draft, needs_reference: bool) -> None:
    """Takes the adapter's settings. LLaMA-Factory merges the earlier adapters, and trains the last or a new one."""
    named = as_text("adapter_name_or_path", draft.take("adapter_name_or_path", ""))
    merged = [each.strip() for each in named.split(",") if each.strip()]
    continued = merged.pop() if not is_on(draft.take("create_new_adapter")) and merged else None
    if merged and ("model.quantize" in draft.ours or "z3" in str(draft.theirs.get("deepspeed"))):
        advice = "LLaMA-Factory can't merge it in 4 bits or under ZeRO-3. Merge it first, and name that model."
        draft.refuse("adapter_name_or_path", named, advice)
    elif merged:
        base, folder = draft.take("model_name_or_path"), f"models/{draft.name}-base"
        flags = [f"--base-model={as_text('model_name_or_path', base)}", f"--output={folder}", "--dtype=fp32"]
        flags += source_flags(draft.theirs, {"model_revision": "--revision"})
        flags += ["--trust-remote-code"] if is_on(draft.theirs.get("trust_remote_code")) else []
        draft.commands.append(["truetune", "merge", *flags, *(f"--adapters={each}" for each in merged)])
        draft.ours["model.name"] = folder
        draft.note(f"The script merges {', '.join(map(quote, merged))} into {folder}, which is the job's model.")
    if continued:
        training.continue_adapter(draft, continued, "adapter_name_or_path")
        if needs_reference:
            reason = "LLaMA-Factory's reference is the model without that adapter, and Truetune's is the one with it."
            draft.require("create_new_adapter", "false", "true", reason)
    else:
        draft.ours |= {"lora.r": int(rank := draft.number("lora_rank", 8)), "lora.alpha": 2 * rank}
        draft.take_if("lora_target", "all")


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
    flags = source_flags(entry, {"subset": "--subset", "split": "--split"})
    formatting, is_ranked = entry.pop("formatting", "alpaca"), entry.pop("ranking", False)
    columns = as_section(name, entry.pop("columns", USUAL_COLUMNS if formatting == "alpaca" else {}))
    declared = list(columns.values())
    if formatting == "alpaca":
        prompt = f"{{{as_text(name, columns.pop('prompt', 'instruction'))}}}"
        if query := as_text(name, columns.pop("query", "")):  # those of the two that are filled, a line break apart
            prompt = f"{prompt}\\n{{{query}}}{{|}}{{{query}}}{{|}}{prompt}"
        response = as_text(name, columns.pop("response", "output"))
    else:
        prompt, response = as_text(name, columns.pop("messages", "conversations")), None
    if stage == "pt":
        flags.append(f"--text={prompt}")
    elif is_ranked:
        answers = source_flags(columns, {"chosen": "--chosen", "rejected": "--rejected"})
        flags += ["--chat", f"--prompt={prompt}", *answers]
    elif response:
        flags += ["--chat", f"--prompt={prompt}", f"--target={response}"]
    else:
        flags.append(f"--messages={prompt}")
    if stage != "pt":  # a column that isn't declared isn't read
        flags += [f"--ignore={each}" for each in ("system", "history", "tools") if each not in declared]
    if (system := columns.pop("system", None)) and stage != "pt":
        flags.append(f"--system={{{system}}}")
    if columns.get("history") == "history":
        del columns["history"]
    if columns.get("tools") == "tools":
        del columns["tools"]
        draft.note("Tools and their calls are written by the job's chat template, and not in LLaMA-Factory's format.")
    if _has_usual_tags(entry.get("tags")):
        del entry["tags"]
    entry = {key: value for key, value in entry.items() if key not in ("ms_hub_url", "om_hub_url")}
    refuse_the_rest(draft, name, {f"columns.{key}": value for key, value in columns.items()} | entry)
    return [*flags, "--", as_text(name, hub) if hub else str(folder / as_text(name, file))]


def _has_usual_tags(tags: Any) -> bool:
    usual = "from value role content human user gpt assistant system observation tool function_call".split()
    return isinstance(tags, dict) and all(each in usual for each in tags.values())
