"""Chat templates with the shapes of the stock ones, each with what it should supervise in a turn."""

import json

from tests import tiny

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]"]

# A default system turn, and no place for tools.
CHATML = """
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe helpful.<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""

# BOS, trimmed turns, today's date, and a call in place of the text.
LLAMA = """
{%- macro head(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token + head('system') + 'Year: ' + strftime_now('%Y') + (tools | tojson if tools else '') + '<|eot_id|>' }}
{%- for m in messages %}
{{- head(m.role) + (m.tool_calls[0].function | tojson if 'tool_calls' in m else m.content | trim) + '<|eot_id|>' }}
{%- endfor %}
{{- head('assistant') if add_generation_prompt }}"""

# Another name for the assistant, the system prompt inside the first question, and roles that must alternate.
GEMMA = """
{{- bos_token }}{% set system = messages[0].role == 'system' %}
{%- for m in messages[system | int:] %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}
{{- '<start_of_turn>' + m.role.replace('assistant', 'model') + '\n' }}
{{- messages[0].content + '\n\n' if system and loop.first }}{{ m.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt }}"""

# No header, EOS as the turn's end, and the system prompt and the tools beside the last question.
MISTRAL = """
{{- bos_token }}{% set system = messages[0].role == 'system' %}
{%- for m in messages[system | int:] %}
{%- if m.role == 'user' %}
{%- set last = 'user' not in messages[system | int + loop.index:] | map(attribute='role') %}
{{- '[AVAILABLE_TOOLS]' + tools | tojson if tools and last }}
{{- '[INST] ' + (messages[0].content + '\n\n' if system and last else '') + m.content + '[/INST]' }}
{%- elif m.role == 'tool' %}{{ '[RESULT]' + m.content }}
{%- elif m.tool_calls %}{{ '[TOOL_CALLS]' + m.tool_calls[0].function | tojson + eos_token }}
{%- else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}
{%- endfor %}"""

# Reasoning is dropped from earlier turns, and the last gets an empty block if it has none.
QWEN = """
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role.replace('tool', 'user') + '\n' }}
{%- if m.role == 'assistant' %}
{%- if 'user' not in messages[loop.index:] | map(attribute='role') and (loop.last or m.reasoning_content) %}
{{- '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}
{%- endif %}
{{- m.content }}{% for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""

FUNCTION = {"name": "fly", "arguments": {"height": 3}}
TOOLS = [{"type": "function", "function": {"name": "fly", "description": "Flies.", "parameters": {"type": "object"}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}}

# The template, what it does to an answer, its end of a turn, and what it writes before a call.
SHAPES = {
    "chatml": (CHATML, str, "<|im_end|>", None),
    "llama": (LLAMA, str.strip, "<|eot_id|>", ""),
    "gemma": (GEMMA, str.strip, "<end_of_turn>", None),
    "mistral": (MISTRAL, str.strip, tiny.EOS, "[TOOL_CALLS]"),
    "qwen": (QWEN, str, "<|im_end|>", "<tool_call>"),
}


def tokenizer(template):
    made = tiny.tokenizer()
    made.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": SPECIAL})
    made.chat_template = template
    return made


def user(content):
    return {"role": "user", "content": content}


def assistant(content=None, **more):
    return {"role": "assistant", "content": content, **more}


def row(name, *messages, **more):
    return {"schema_version": "truetune-chat-v1", "id": name, "messages": list(messages), **more}
