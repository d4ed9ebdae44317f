"""Writes a model's prompting into a Jinja template, so that any server that renders it gives training's prompt.

A server knows only the messages and the tools of a request. The lines that go before the model's own template add what
training's rows shared. They keep to the part of Jinja that llama.cpp implements too.
"""

import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from truetune.data.prompting import Prompting
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import QUESTION, TODAY, ChatTemplate
from truetune.data.tokenize.row_tokenizer import added_bos

ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
DATE = re.compile(r"""strftime_now\((["'])([^"'\\]*)\1\)""")
# llama.cpp has no map("tojson"). Models that were saved with an earlier wording of our own templates use it.
MAPPED_TOOLS = re.compile(r'\+ tools \| map\(attribute="function"\) \| map\("tojson"\) \| join\("\\n"\) \+')
LOOPED_TOOLS = r'}}{% for tool in tools %}{{ "\n" if not loop.first }}{{ tool.function | tojson }}{% endfor %}{{'
FIND_QUESTION = [
    "set truetune = namespace(last=-1)",
    "for message in messages",
    'if message.role == "user"',
    "set truetune.last = loop.index0",
    "endif",
    "endfor",
    'set truetune_text = messages[truetune.last].content if truetune.last >= 0 else ""',
    "if truetune_text is not string",
    'set truetune_text = truetune_text[0].text if truetune_text and truetune_text | length == 1 else ""',
    "endif",
]
# For a template that takes content only as parts. llama.cpp gives it strings, once the lines above have read one.
AS_PARTS = [
    "set truetune = namespace(messages=[])",
    "for message in messages",
    'if message.content is string and message.role != "tool" and not message.tool_calls',
    'set part = {"type": "text", "text": message.content }',
    'set truetune.messages = truetune.messages + [{"role": message.role, "content": [part] } ]',
    "else",
    "set truetune.messages = truetune.messages + [message]",
    "endif",
    "endfor",
    "set messages = truetune.messages",
]


def served_templates(template: ChatTemplate | None, prompting: Prompting | None, bos: str) -> dict[str, str]:
    """Returns the templates for a server's chat requests, by name. `bos` is what a text prompt starts with, if any.

    A model that trained on pairs is asked only the last user's message, as text.
    """
    if prompting and not prompting.chat and not (prompting.plain_text and template):
        return {"default": text_template(prompting, bos)}
    if template is None:
        return {}
    sources = {name: MAPPED_TOOLS.sub(lambda _: LOOPED_TOOLS, source) for name, source in template.sources.items()}
    if not (prompting and prompting.chat):
        return sources
    if prompting.tools and "tool_use" in sources:  # a server would choose by the request's own tools
        sources["default"] = sources["tool_use"]
    as_parts = AS_PARTS if template.dialect.has_parts else []
    opening = _statements([*_hiding(template, prompting), *_shared(prompting), *as_parts])
    return {
        name: opening + DATE.sub(lambda call: _literal(TODAY.strftime(call[2])), source)
        for name, source in sources.items()
    }


def as_one_template(templates: dict[str, str]) -> str:
    """Returns one template that chooses among the named ones as transformers would, for a server that takes one."""
    if "tool_use" not in templates:
        return templates["default"]
    with_tools, without = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))  # as Jinja does
    return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}"


def text_bos(tokenizer: Any, prompting: Prompting | None) -> str:
    """Returns the BOS that a text prompt starts with, or "" if it has none."""
    has_bos = added_bos(tokenizer) is not None and (prompting is None or prompting.takes_bos)
    return tokenizer.bos_token if has_bos else ""


def text_template(prompting: Prompting | None, bos: str) -> str:
    """Returns a template that writes the last user's message as a text prompt."""
    filling = _filling(prompting, []) if prompting else []
    return _statements([*FIND_QUESTION, *filling]) + f"{{{{ {_literal(bos)} + truetune_text }}}}"


def _hiding(template: ChatTemplate, prompting: Prompting) -> list[str]:
    """Returns statements that hide the variables which llama-server passes unasked, and which beat any default.

    A request may still turn thinking off, if training left it on without the job saying so.
    """
    names, thinking = ["date_string", "datetime"], "enable_thinking"
    with suppress(RowError):
        turned_on = replace(template, variables=template.variables | dict[str, Any]({thinking: True}))
        if turned_on.render([QUESTION], prompting=True) != template.render([QUESTION], prompting=True):
            names.append(thinking)
    if thinking in prompting.chat_template_kwargs and thinking not in names:
        names.append(thinking)
    used = [name for name in names if any(name in source for source in template.sources.values())]
    return [f"set {name} = truetune_undefined" for name in used]


def _shared(prompting: Prompting) -> list[str]:
    """Returns the statements that give a request the prompt's template, the system prompt and the tools."""
    question = '{"role": "user", "content": truetune_text }'
    asking = f"set messages = messages[:truetune.last] + [{question}] + messages[truetune.last + 1:]"
    filling = _filling(prompting, [asking])
    statements = [*FIND_QUESTION, *filling] if filling else []
    if prompting.system:
        statements += [
            'if not messages or messages[0].role != "system"',
            f"set messages = {_literal([{'role': 'system', 'content': prompting.system}])} + messages",
            "elif not messages[0].content",
            "set messages = messages[1:]",
            "endif",
        ]
    if prompting.tools:
        statements += ["if not tools and not no_tools", f"set tools = {_literal(prompting.tools)}", "endif"]
    return statements


def _filling(prompting: Prompting, then: list[str]) -> list[str]:
    """Returns statements that do to `truetune_text` what `PromptForm.filled` does, and `then` if that changed it."""
    if not ((form := prompting.form) and form.takes_one_text):
        return []
    marks = {"startswith": form.opening, "endswith": form.ending}
    if not (tests := [f"truetune_text.{test}({_literal(mark)})" for test, mark in marks.items() if mark]):
        return []
    filled = " + truetune_text + ".join(map(_literal, form.pieces))
    filling = [f"set truetune_text = {filled}"]
    if cue := form.ending.rstrip():  # a client may have added or dropped space after it
        nearly = f"truetune_text.rstrip().endswith({_literal(cue)})"
        nearly += f" and {tests[0]}" if form.opening else ""
        mended = f"set truetune_text = truetune_text.rstrip() + {_literal(form.ending[len(cue) :])}"
        filling = [f"if {nearly}", mended, "else", *filling, "endif"]
    return [f"if truetune_text and not ({' and '.join(tests)})", *filling, *then, "endif"]


def _statements(statements: list[str]) -> str:
    return "".join(f"{{% {each} %}}\n" for each in statements)


def _literal(value: Any) -> str:
    """Returns a JSON value as a Jinja expression, in which a user's text stays text."""
    if isinstance(value, str):
        return f'"{value.translate(ESCAPES)}"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, float):  # llama.cpp reads no exponent
        digits = format(Decimal(repr(value)), "f")
        return digits if "." in digits else f"{digits}.0"
    return str(value).lower()
