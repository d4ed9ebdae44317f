"""Turns an entry of Axolotl's `datasets` into the arguments of `truetune data import`."""

from typing import Any

from truetune.job.converting import chat_templates
from truetune.job.converting.draft import (
    WITHOUT_CONTEXT,
    Draft,
    as_section,
    as_text,
    refuse_the_rest,
    source_flags,
    sources_of,
    template,
)

ALPACA = {
    "system_format": "",
    "format": "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    "no_input_format": "Below is an instruction that describes a task. Write a response that appropriately completes "
    "the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n",
}
# Preference types such as chatml.intel: after the template's name, where each has its prompt and its answers.
PAIRS = {
    "prompt_pairs": ["--chat"],
    "intel": ["--chat"],
    "icr": ["--chat", "--prompt=input", "--chosen=chosen", "--rejected=rejected"],
    "ultra": ["--chat", "--prompt=prompt", "--chosen=chosen.1.content", "--rejected=rejected.1.content"],
}
# Settings of a data set, with the values that say only what `data import` does anyway.
USUAL: dict[str, list[Any]] = {
    "message_property_mappings": [{"role": "role", "content": "content"}, {"role": "from", "content": "value"}],
    "message_field_role": ["role", "from"],
    "message_field_content": ["content", "value"],
    "roles": [{role: [role] for role in ("system", "user", "assistant")}],
    "roles_to_train": [["assistant"]],
    "train_on_eos": ["turn"],
}


def import_arguments(draft: Draft, where: str, entry: dict[str, Any], method: str | None) -> list[str]:
    sources, kind = sources_of(where, entry), entry.pop("type", None)
    flags = source_flags(entry, {"name": "--subset", "split": "--split", "revision": "--revision"})
    entry.pop("ds_type", None)
    family, _, layout = str(kind).partition(".")
    if kind in ("completion", "pretrain"):
        flags.append(f"--text={entry.pop('field', None) or entry.pop('text_column', 'text')}")
    elif kind == "chat_template" and not method:
        flags.append(f"--messages={entry.pop('field_messages', 'messages')}")
    elif kind == "chat_template.default":
        columns = {"--prompt": "messages", "--chosen": "chosen", "--rejected": "rejected"}
        flags += ["--chat", *(f"{flag}={entry.pop(f'field_{name}', name)}" for flag, name in columns.items())]
    elif method and family in ("chatml", "llama3") and layout in PAIRS:
        flags += PAIRS[layout]
        chat_templates.carry(draft, f"{where}.type", family, draft.theirs.get("base_model"))
    elif method not in (None, "grpo") and (isinstance(kind, dict) or kind is None):
        flags += _own_pairs(draft, where, as_section(where, kind or {}))
    elif not method and (isinstance(kind, dict) or kind == "alpaca"):
        flags += _own_format(draft, where, as_section(where, ALPACA if kind == "alpaca" else kind))
    elif kind is not None or not method:
        advice = "Its prompts aren't known here. Use chat_template, alpaca, completion or a section of formats."
        draft.refuse(f"{where}.type", kind, advice)
    refuse_the_rest(draft, where, {name: value for name, value in entry.items() if value not in USUAL.get(name, [])})
    return [*flags, "--", *sources]


def _own_format(draft: Draft, where: str, kind: dict[str, Any]) -> list[str]:
    """Returns the flags for `format`, and for `no_input_format`, which a row with an empty input gets."""
    columns = {name: kind.pop(f"field_{name}", name) for name in ("instruction", "input", "system", "output")}
    full = as_text("format", kind.pop("format", "{instruction} {input} "))
    short = kind.pop("no_input_format", "{instruction} " if "{input}" in full else full)
    formats = list(dict.fromkeys([full, as_text("no_input_format", short)]))
    system_format = as_text("system_format", kind.pop("system_format", "{system}"))
    system = as_text("system_prompt", kind.pop("system_prompt", "")).replace("{", "{{").replace("}", "}}")
    openings = [system_format] if system_format else []  # a row's own system prompt comes first
    openings.append(system_format.replace("{system}", system) if system else "")
    if len(formats) > 1 and "{input}" not in full:
        draft.refuse(f"{where}.type.no_input_format", short, "`format` has no {input}. Keep one of the two formats.")
    refuse_the_rest(draft, f"{where}.type", kind)
    prompt = "{|}".join(template(opening + text, **columns) for opening in openings for text in formats)
    unread = ["--ignore=history"] if system_format else WITHOUT_CONTEXT
    return [*unread, f"--prompt={prompt}", f"--target={as_text('field_output', columns['output'])}"]


def _own_pairs(draft: Draft, where: str, kind: dict[str, Any]) -> list[str]:
    """Returns the flags for preference rows whose fields and formats the config names."""
    columns = {name: kind.pop(f"field_{name}", name) for name in ("prompt", "system", "chosen", "rejected")}
    flags = [
        f"--{name}={template(as_text(name, kind.pop(f'{name}_format', '') or f'{{{name}}}'), **columns)}"
        for name in ("prompt", "chosen", "rejected")
    ]
    refuse_the_rest(draft, f"{where}.type", kind)
    return flags if f"{{{columns['system']}}}" in flags[0] else [*flags, *WITHOUT_CONTEXT]
