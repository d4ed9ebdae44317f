"""The settings that are Axolotl's own, and its defaults."""

import re
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.job.converting.draft import Draft, Import, as_section, as_text, is_on, source_flags
from truetune.job.converting.secrets import described

METHODS = {None: None, "dpo": "preference", "ipo": "preference", "simpo": "preference", "grpo": "grpo"}
DEFAULTS = {"data.max_seq_len": 512, "data.overlength": "exclude", "train.warmup_ratio": 0.03}
BATCH_KEY, BATCH, VAL_SIZE = "micro_batch_size", 1, "val_set_size"
OPENS_WITH = "Axolotl opens an Alpaca prompt with a sentence on the task, and `data import` doesn't."


def convert(draft: Draft) -> set[str]:
    """Takes the settings that need more than another name. Returns the sections that the job has."""
    draft.ours |= DEFAULTS
    method, adapter = draft.take("rl"), draft.take("adapter")
    if method not in list(METHODS) or adapter not in (None, "lora", "qlora"):
        raise InputError(
            f"its method, {described(method if method not in list(METHODS) else adapter)}, isn't one of Truetune's. "
            "Those are fine-tuning with lora, qlora or every weight, and dpo, ipo, simpo and grpo."
        )
    if METHODS[method] == "preference":
        draft.ours["preference.loss"] = method
    if method == "grpo":
        _grpo(draft)
    if is_on(draft.take("load_in_4bit")) | (adapter == "qlora"):
        draft.ours["model.quantize"] = "nf4"
    if is_on(draft.take("lora_target_linear")) and (named := draft.take("lora_target_modules")):
        draft.drop("lora_target_modules", named, "Every linear layer but the head gets LoRA. For others, list all.")
    if not draft.theirs.keys() & {"warmup_steps", "warmup_ratio"}:
        draft.differences.append("The warm-up is 3% of the run, which Axolotl would cut to 100 steps.")
    for name in ("special_tokens", "plugins"):  # padding, and kernels
        given = draft.theirs.get(name)
        if isinstance(given, dict | list) and all(
            re.search("^pad_token$|Liger|CutCrossEntropy", str(x)) for x in given
        ):
            draft.needless.append(name)
            draft.take(name)
    if (template := draft.take("chat_template", "tokenizer_default")) == "chatml":
        draft.ours["model.chat_template"] = template
    elif template != "tokenizer_default":
        draft.drop("chat_template", template, "The tokenizer's own is used, unless model.chat_template names another.")
    for name in ("datasets", "pretraining_dataset", "test_datasets"):
        entries = draft.take(name, [])
        for number, entry in enumerate(entries if isinstance(entries, list) else [{"path": entries}]):
            entry = {"type": "pretrain"} | as_section(name, entry) if name == "pretraining_dataset" else entry
            arguments = _import(draft, f"{name}.{number}", as_section(f"{name}.{number}", entry), method)
            draft.imports.append(Import(arguments, name == "test_datasets"))
    return {each for each in (METHODS[method], adapter and "lora") if each}


def _grpo(draft: Draft) -> None:
    settings = as_section("trl", draft.take("trl", {}))
    functions = settings.pop("reward_funcs", None)
    if not (isinstance(functions, list) and functions):
        raise InputError("trl.reward_funcs names no function. GRPO needs one.")
    modules = (as_text("trl.reward_funcs", each).rpartition(".") for each in functions)
    draft.ours["grpo.rewards"] = [f"{module.replace('.', '/')}.py:{name}" for module, _, name in modules]
    draft.differences.append("A reward is called for one answer at a time: f(prompt, answer, reference, metadata).")
    if "temperature" in settings:
        draft.carry("grpo.temperature", settings.pop("temperature"), "trl.temperature")
    for name, value in settings.items():
        if name in ("num_generations", "max_completion_length"):
            draft.theirs[name] = value
        else:
            draft.drop(f"trl.{name}", value, "GRPO has one update a step, no KL term, and Truetune's own sampler.")


def _import(draft: Draft, where: str, entry: dict[str, Any], method: str | None) -> list[str]:
    """Returns the arguments that import one data set."""
    if "path" not in entry:
        raise InputError(f"{where} has no path. Add one.")
    path, files, kind = (
        as_text(f"{where}.path", entry.pop("path")),
        entry.pop("data_files", []),
        entry.pop("type", None),
    )
    files = [as_text(f"{where}.data_files", each) for each in (files if isinstance(files, list) else [files])]
    is_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", path) and not Path(path).exists()
    sources = [f"hf://datasets/{path}/{each}" if is_hub else each for each in files] or [path]
    flags = source_flags(entry, {"name": "--subset", "split": "--split", "revision": "--revision"})
    entry.pop("ds_type", None)
    if kind in ("completion", "pretrain"):
        flags.append(f"--text={entry.pop('field', None) or entry.pop('text_column', 'text')}")
    elif kind == "chat_template":
        flags.append(f"--messages={entry.pop('field_messages', 'messages')}")
    elif kind == "chat_template.default":
        columns = {"--prompt": "messages", "--chosen": "chosen", "--rejected": "rejected"}
        flags += ["--chat", *(f"{flag}={entry.pop(f'field_{name}', name)}" for flag, name in columns.items())]
    elif kind == "alpaca":
        draft.differences += [] if OPENS_WITH in draft.differences else [OPENS_WITH]
    elif isinstance(kind, dict) and not method:
        flags += _own_format(draft, where, as_section(where, kind))
    else:
        flags += ["--chat"] if method else []
        draft.drop(f"{where}.type", kind, "`data import` goes by the columns. Read its rows in `truetune check`.")
    for name, value in entry.items():
        if not _is_usual(name, value):
            draft.drop(f"{where}.{name}", value, "See `truetune data import --help`.")
    return [*flags, "--", *sources]


def _is_usual(name: str, value: Any) -> bool:
    """Returns whether a data set's setting says only what `data import` does anyway."""
    usual: dict[str, list[Any]] = {
        "message_property_mappings": [{"role": "role", "content": "content"}, {"role": "from", "content": "value"}],
        "message_field_role": ["role", "from"],
        "message_field_content": ["content", "value"],
        "roles_to_train": [["assistant"]],
        "train_on_eos": ["turn"],
    }
    return value in usual.get(name, [])


def _own_format(draft: Draft, where: str, kind: dict[str, Any]) -> list[str]:
    """Returns the flags for a prompt format, whose placeholders stand for columns."""
    has_system = "field_system" in kind
    columns = {name: kind.pop(f"field_{name}", name) for name in ("instruction", "input", "system", "output")}
    text = str(kind.pop("format", "{instruction} {input}"))
    if has_system and "{system}" not in text:
        text = str(kind.pop("system_format", "{system}")) + text
    elif system := kind.pop("system_prompt", None):
        braced = str(system).replace("{", "{{").replace("}", "}}")
        text = str(kind.pop("system_format", "{system}")).replace("{system}", braced) + text
    if kind.get("no_input_format") == text:
        del kind["no_input_format"]
    for name, value in kind.items():
        draft.drop(f"{where}.type.{name}", value, "Every row gets the one `format`.")
    template = re.sub(r"\{(instruction|input|system)\}", lambda found: f"{{{columns[found[1]]}}}", text)
    return ["--prompt=" + template.replace("\\", "\\\\").replace("\n", "\\n"), f"--target={columns['output']}"]
