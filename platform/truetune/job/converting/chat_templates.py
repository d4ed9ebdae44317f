"""What the chat templates that Axolotl and LLaMA-Factory know by name become here."""

import re
from typing import Any

from truetune.job.converting.draft import Draft

# For each name, the models whose own template writes the same text for a conversation without tools.
OWN = {
    "llama3": r"llama-3-\d+b-instruct",
    "qwen_25": r"qwen2\.5-(coder-)?[\d.]+b-instruct$",
    "qwen": r"qwen2\.5-(coder-)?[\d.]+b-instruct$",
    "qwen3": r"qwen3-[\d.]+b(-a\d+b)?$",
    "qwen3_nothink": r"qwen3-.*instruct",
    "gemma3": r"gemma-3-.*-it",
    "gemma3n": r"gemma-3n-.*-it",
}
QWEN_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
# The later Llama 3 models' own template adds a system prompt with dates. Axolotl's trims a message, as they do.
LLAMA3 = (
    "{{ bos_token }}{% for turn in messages %}<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n"
    "{{ turn.content TRIM}}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def carry(draft: Draft, key: str, name: Any, model: Any) -> str | None:
    """Gives the job the template that `key` names, or refuses it. Returns a default system prompt for the rows."""
    if isinstance(name, str) and name in OWN and re.search(OWN[name], str(model).lower()):
        draft.needless.append(key)
    elif name in ("chatml", "qwen3_nothink", "qwen"):
        draft.ours["model.chat_template"] = "chatml"
        return QWEN_SYSTEM if name == "qwen" else None
    elif name == "llama3":
        draft.ours["model.chat_template"] = path = f"jobs/{draft.name}.jinja"
        draft.files[path] = LLAMA3.replace("TRIM", "| trim " if key == "chat_template" else "")
    else:
        advice = "It may write other tokens than the model's own template. Delete it to train with that one."
        draft.refuse(key, name, advice)
    return None
