"""The settings that are Axolotl's own, and its defaults."""

import re

from truetune.errors import InputError
from truetune.job.converting import chat_templates, training, trl
from truetune.job.converting.axolotl_data import import_arguments
from truetune.job.converting.draft import UNCONVERTED, Draft, Import, as_section, is_on
from truetune.job.converting.secrets import described

METHODS = {None: None, "dpo": "preference", "ipo": "preference", "simpo": "preference", "grpo": "grpo"}
DEFAULTS = {"data.max_seq_len": 512, "data.overlength": "exclude", "train.warmup_ratio": 0.03, "train.epochs": 1}
PLUGINS_FOR_SPEED = r".*\.(Liger|CutCrossEntropy|Kernels|ExpertParallel|SwanLab)Plugin"


def convert(draft: Draft) -> set[str]:
    """Takes the settings that need more than another name. Returns the sections that the job has."""
    draft.ours |= DEFAULTS
    draft.theirs.setdefault("micro_batch_size", "1")
    method, adapter = draft.take("rl"), draft.take("adapter")
    if method not in list(METHODS) or adapter not in (None, "lora", "qlora"):
        key, value = ("rl", method) if method not in list(METHODS) else ("adapter", adapter)
        raise InputError(
            f"{key}: its method, {described(value)}, isn't one that is converted. "
            f"Those are fine-tuning with lora, qlora or every weight, and dpo, ipo, simpo and grpo. {UNCONVERTED}"
        )
    if method:
        draft.theirs |= as_section("trl", draft.take("trl", {}))
    if METHODS[method] == "preference":
        trl.preference(draft, str(method), bool(adapter))
    if method == "grpo":
        trl.grpo(draft)
    if is_on(draft.take("load_in_4bit")) | (adapter == "qlora"):
        draft.ours["model.quantize"] = "nf4"
    _lora(draft, bool(adapter))
    if not draft.theirs.keys() & {"warmup_steps", "warmup_ratio"}:
        draft.note("The warm-up is 3% of the run, which Axolotl would cut to 100 steps.")
    if draft.take_if("excess_length_strategy", "raise", "truncate"):
        draft.ours["data.overlength"] = "error"
        draft.note(training.NO_TRUNCATION)
    draft.take_if("excess_length_strategy", "drop")
    if "early_stopping_patience" in draft.theirs and not method:
        draft.ours["train.keep"] = "best"
    _tokens_and_plugins(draft)
    _data(draft, method)
    return {each for each in (METHODS[method], adapter and "lora") if each}


def _lora(draft: Draft, has_adapter: bool) -> None:
    is_linear, named = is_on(draft.take("lora_target_linear")), draft.theirs.get("lora_target_modules", [])
    if has_adapter and (adapter := draft.take("lora_model_dir")):
        training.continue_adapter(draft, adapter, "lora_model_dir")
    elif has_adapter and is_linear and named:  # Axolotl adds the two up
        draft.take("lora_target_modules")
        if re.search("embed|head|wte", str(named)):
            draft.refuse("lora_target_linear", True, "Delete it, and list every module in lora_target_modules.")
        draft.needless.append("lora_target_modules")


def _tokens_and_plugins(draft: Draft) -> None:
    for name, token in as_section("special_tokens", draft.take("special_tokens", {})).items():
        if name == "pad_token":
            draft.needless.append("special_tokens")
        else:
            advice = (
                "The tokenizer's own is used. Delete it to train so, which changes nothing if the two are the same."
            )
            draft.refuse(f"special_tokens.{name}", token, advice)
    plugins = draft.take("plugins", [])
    for number, plugin in enumerate(plugins if isinstance(plugins, list) else [plugins]):
        if not re.fullmatch(PLUGINS_FOR_SPEED, str(plugin)):
            draft.refuse(f"plugins.{number}", plugin)
    draft.needless += ["plugins"] if plugins else []


def _data(draft: Draft, method: str | None) -> None:
    draft.val_size = "val_set_size", draft.number("val_set_size", 0)
    for name in ("datasets", "pretraining_dataset", "test_datasets"):
        entries = draft.take(name, [])
        for number, entry in enumerate(entries if isinstance(entries, list) else [{"path": entries}]):
            entry = {"type": "pretrain"} | as_section(name, entry) if name == "pretraining_dataset" else entry
            arguments = import_arguments(draft, f"{name}.{number}", as_section(f"{name}.{number}", entry), method)
            draft.imports.append(Import(arguments, name == "test_datasets"))
    flags = {flag.partition("=")[0] for each in draft.imports for flag in each.arguments}
    if (template := draft.take("chat_template", "tokenizer_default")) == "tokenizer_default":
        return
    if flags & {"--chat", "--messages"} and "model.chat_template" not in draft.ours:
        chat_templates.carry(draft, "chat_template", template, draft.theirs.get("base_model"))
    else:
        draft.needless.append("chat_template")
