"""Turns a prompt that someone puts to a model into the tokens that training would have given that model."""

from collections.abc import Mapping, Sequence
from typing import Any

from truetune.data.conversation import parse_conversation
from truetune.data.prompting import Prompting
from truetune.data.strict_json import RowError
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import InputError, quote


def prompt_as_trained(
    prompt: str | Sequence[Mapping[str, Any]], tokenizer: RowTokenizer, prompting: Prompting, place: str
) -> list[int]:
    """Returns the tokens of a text, or of a list of messages. `place` names the prompt in an error.

    A text gets the form, the system prompt and the tools that training had. Messages are taken as they are.
    """
    if not (prompt and isinstance(prompt, str | list | tuple)):
        raise InputError("is empty, or is neither a string nor a list of messages", "Give the model some text.", place)
    try:
        if not isinstance(prompt, str):
            messages = parse_conversation(list(prompt), None, is_prompt=True).messages
        elif prompting.chat:
            messages = opening(in_form(prompt, prompting), prompting.system)
        else:
            return text_tokens(in_form(prompt, prompting), tokenizer, prompting)
        if tokenizer.template is None:
            raise RowError("is a list of messages, and the model has no chat template", "Make it a string.")
        return tokenizer.encode([tokenizer.template.render(messages, prompting.tools, prompting=True)])[0]
    except RowError as error:
        raise InputError(error.problem, error.fix, place) from None


def in_form(prompt: str, prompting: Prompting) -> str:
    """Returns the prompt in the form of training's prompt template, if there was one and the prompt lacks it."""
    form = prompting.form
    if not (form and form.fields) or form.fits(prompt):
        return prompt
    # A shell adds a last line break to what is piped, and drops any from what it substitutes.
    if form.ending.strip() and form.fits(mended := prompt.rstrip() + form.ending[len(form.ending.rstrip()) :]):
        return mended
    if not form.takes_one_text:
        raise RowError(
            f"the model was trained on prompts like {quote(prompting.prompt_template, 500)}",
            "Write it so, with your text in place of each name in braces.",
        )
    return form.filled(prompt.removesuffix("\n"))


def opening(prompt: str, system: str | None) -> list[dict[str, Any]]:
    """Returns the messages of a conversation in which the user has said only `prompt`."""
    before = [{"role": "system", "content": system}] if system else []
    return [*before, {"role": "user", "content": prompt}]


def text_tokens(prompt: str, tokenizer: RowTokenizer, prompting: Prompting) -> list[int]:
    """Returns the tokens of a prompt that goes through no chat template, with a BOS if training had one."""
    bos = [tokenizer.bos_id] if tokenizer.bos_id is not None and prompting.takes_bos else []
    return bos + tokenizer.encode([prompt])[0]
