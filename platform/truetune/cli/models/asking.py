"""Turns the PROMPT and the flags of `truetune generate` into the tokens that training would have given the model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.cli.running import warn
from truetune.data.conversation import Conversation, parse_conversation
from truetune.data.examples import ExampleImage
from truetune.data.prompting import Prompting
from truetune.data.strict_json import RowError
from truetune.data.tokenize.asking import in_form, opening, text_tokens, with_pinned_images
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import InputError, refusing
from truetune.preflight.prompting import sample_conversation, settings_of
from truetune.storage.location import locate

NAMES = {"system": "system prompt", "tools": "tools"}


@dataclass(frozen=True)
class Asking:
    """What the user asked for. A setting that is None is left to the model's prompting."""

    prompt: str
    as_is: bool
    chat: bool | None
    system: str | None
    tools: str | None  # a file
    no_tools: bool
    like: str | None  # a manifest
    images: Sequence[str] = ()  # files, which go before the text


def prompt_tokens(
    asking: Asking, tokenizer: RowTokenizer, prompting: Prompting
) -> tuple[list[int], tuple[ExampleImage, ...]]:
    """Returns the tokens of the prompt, and the images among them."""
    if not asking.prompt:
        raise InputError("PROMPT: is empty. Give the model some text.")
    prompt = asking.prompt if asking.as_is else _in_form(asking.prompt, prompting)
    if prompting.chat if asking.chat is None else asking.chat:
        if tokenizer.template is None:
            raise InputError("--chat: the model has no chat template. Leave it out.")
        if prompting.images and not asking.images:
            warn(["The model was trained on images, and this prompt has none. Pass --image FILE."])
        return _chat_tokens(prompt, asking.images, chat_settings(asking, prompting), tokenizer)
    flags = {"--system": asking.system, "--tools": asking.tools, "--like": asking.like, "--image": asking.images}
    for flag, value in flags.items():
        if value:
            raise InputError(f"{flag}: the model is given plain text, which has no place for that. Add --chat.")
    return text_tokens(prompt, tokenizer, prompting), ()


def _in_form(prompt: str, prompting: Prompting) -> str:
    try:
        return in_form(prompt, prompting)
    except RowError as error:
        raise InputError(error.problem, f"{error.fix} Or pass --as-is.", place="PROMPT") from None


def chat_settings(asking: Asking, prompting: Prompting) -> dict[str, Any]:
    """Returns the `system` prompt and the `tools`: as their flags have them, or as --like or training had them."""
    if asking.tools and asking.no_tools:
        raise InputError("--tools and --no-tools contradict each other. Leave one out.")
    given = settings_of(_first_like(asking.like, prompting)) if asking.like else {}
    if asking.system is not None:
        given["system"] = asking.system
    if asking.tools or asking.no_tools:
        given["tools"] = _read_tools(asking.tools) if asking.tools else None
    warn(
        f"Each training conversation had its own {NAMES[name]}, and this prompt has none. Pass --{name}, or --like."
        for name in prompting.varying
        if name not in given
    )
    return {"system": prompting.system, "tools": prompting.tools} | given


def _first_like(manifest: str, prompting: Prompting) -> Conversation:
    with refusing(f"--like: {manifest} can't be read", "Name a manifest of conversations.", OSError, RowError):
        conversation = sample_conversation(locate(manifest), prompting)
    if not conversation:
        raise InputError(f"--like: {manifest} has no conversation among its first rows. Name a manifest of them.")
    return conversation


def _read_tools(name: str) -> list[dict[str, Any]] | None:
    fix = "Name a JSON file with an array of tools in OpenAI's form."
    with refusing(f"--tools: {name} can't be read", fix, OSError, ValueError, RecursionError):
        tools = json.loads(locate(name).read_bytes())
    try:
        return parse_conversation([{"role": "user", "content": "a"}], tools, is_prompt=True).tools
    except RowError as error:
        raise InputError(f"--tools: in {name}, {error}") from None


def _chat_tokens(
    prompt: str, files: Sequence[str], settings: dict[str, Any], tokenizer: RowTokenizer
) -> tuple[list[int], tuple[ExampleImage, ...]]:
    messages, tools = opening(prompt, settings["system"]), settings["tools"]
    try:
        paths: dict[str, str] = {}
        if files:
            parts = [*({"type": "image", "path": file} for file in files), {"type": "text", "text": prompt}]
            pinned, paths = with_pinned_images([*messages[:-1], {"role": "user", "content": parts}], reads_files=True)
            messages = parse_conversation(pinned, None, is_prompt=True).messages
        tokens, images = tokenizer.encode_prompt(Conversation(messages, tools), paths)
    except RowError as error:
        if files:
            raise InputError(error.problem, error.fix, place="--image") from None
        raise InputError(error.problem, "Change --system or --tools, or pass --no-chat.", place="PROMPT") from None
    if tools and tools[0]["function"]["name"] not in tokenizer.decode(tokens):
        raise InputError("--tools: the model's chat template has no place for tools. Pass --no-tools.")
    return tokens, images
