"""Writes Ollama's Modelfile. Its template is in Go's language, and is worked out from what the model's own writes."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from truetune.data.prompt_form import PromptForm
from truetune.data.prompting import Prompting
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ChatTemplate
from truetune.export.gguf.architectures import Unsupported

MARK = "TruetuneMark"
GREEDY = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
EACH_MESSAGE = "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"


@dataclass(frozen=True)
class OllamaPrompt:
    template: str
    system: str | None = None
    keeps_history: bool = True  # False if the template writes only a conversation's last question


def modelfile(file_name: str, prompt: OllamaPrompt, stops: Sequence[str]) -> str:
    lines = [from_line(file_name), f'TEMPLATE """{prompt.template}"""']
    lines += [f'SYSTEM """{prompt.system}"""'] if prompt.system else []
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join([*lines, *GREEDY, ""])


def from_line(file_name: str) -> str:
    return f'FROM "./{file_name}"'


def text_prompt(prompting: Prompting) -> OllamaPrompt:
    return OllamaPrompt(_filled(".Prompt", prompting.form))


def chat_prompt(template: ChatTemplate, prompting: Prompting, bos: str) -> OllamaPrompt:
    """Returns a template that writes what the model's own does, with the shared tools in it as text.

    It leaves out `bos`, which Ollama adds.
    """

    def around(*roles: str) -> list[str] | None:
        return _around(template, prompting, roles)

    alone, instructed = around("user"), around("system", "user")
    if not alone:
        if not instructed:
            raise Unsupported("its chat template doesn't write a user's message as it is given")
        alone = [instructed[0] + instructed[1], instructed[2]]  # it insists on a system message
    opening, asking = alone
    if not instructed or instructed[2] != asking:  # it has no place for a system prompt, so that opens the question
        instructed = [opening, "\n\n", asking]
    before_system, after_system = _text(instructed[0].removeprefix(bos)), _text(instructed[1])
    system = prompting.system
    by_default = _text(opening.removeprefix(bos))
    if system and not _can_be_quoted(system):
        text = template.render([{"role": "system", "content": system}, _message("user", 0)], prompting.tools, True)
        system = None
        by_default = _text(text.rpartition(f"{MARK}0")[0].removeprefix(bos))
    start = f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{by_default}{{{{ end }}}}"
    question = _filled(".Content", prompting.form) + _text(asking)
    longer = around("user", "assistant", "user", "assistant", "user") or []
    if not longer or longer != [opening, *longer[1:3], *longer[1:3], asking]:
        last_alone = f'{{{{ if and $last (eq .Role "user") }}}}{question}{{{{ end }}}}'
        return OllamaPrompt(start + EACH_MESSAGE + last_alone + "{{ end }}", system, keeps_history=False)
    after_user, after_answer = map(_text, longer[1:3])
    turns = (
        '{{ if eq .Role "user" }}'
        f"{{{{ if $last }}}}{question}{{{{ else }}}}{{{{ .Content }}}}{after_user}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{after_answer}{{{{ end }}}}"
        "{{ end }}"
    )
    return OllamaPrompt(start + EACH_MESSAGE + turns + "{{ end }}", system)


def _around(template: ChatTemplate, prompting: Prompting, roles: Sequence[str]) -> list[str] | None:
    """Returns what the template writes before, between and after such messages, if it writes them in order."""
    with suppress(RowError):
        text = template.render([_message(role, n) for n, role in enumerate(roles)], prompting.tools, prompting=True)
        parts = re.split(rf"{MARK}(\d)", text)
        if parts[1::2] == list(map(str, range(len(roles)))):
            return parts[::2]
    return None


def _message(role: str, number: int) -> dict[str, str]:
    return {"role": role, "content": f"{MARK}{number}"}


def _can_be_quoted(text: str) -> bool:
    """Returns whether a Modelfile, which has no escapes, can hold the text between triple quotes."""
    return '"""' not in text and text == text.strip().strip('"') and text.replace("\n", "").isprintable()


def _filled(variable: str, form: PromptForm | None) -> str:
    """Returns actions that write a variable as `PromptForm.filled` would."""
    as_it_is = f"{{{{ {variable} }}}}"
    if not (form and form.takes_one_text):
        return as_it_is
    first, last = len(form.opening.encode()), len(form.ending.encode())  # Go counts bytes
    tests = [
        f"(ge (len {variable}) {max(first, last)})",
        f"(eq (slice {variable} 0 {first}) {_string(form.opening)})",
        f"(eq (slice {variable} (len (slice {variable} {last}))) {_string(form.ending)})",  # it has no subtraction
    ]
    filled = as_it_is.join(map(_text, form.pieces))
    return f"{{{{ if and {' '.join(tests)} }}}}{as_it_is}{{{{ else }}}}{filled}{{{{ end }}}}"


def _text(text: str) -> str:
    return f"{{{{ {_string(text)} }}}}" if text else ""


def _string(text: str) -> str:
    """Returns the text as a string of Go's, with nothing in it that a Modelfile would act on."""
    escaped = (r"\x22" if char == '"' else json.dumps(char, ensure_ascii=False)[1:-1] for char in text)
    return f'"{"".join(escaped)}"'
