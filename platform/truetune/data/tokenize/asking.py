"""Turns a prompt that someone puts to a model into the tokens that training would have given that model."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from truetune.data.conversation import Conversation, Message, parse_conversation
from truetune.data.examples import ExampleImage
from truetune.data.images.parts import image_part
from truetune.data.images.pixels import read_image
from truetune.data.prompting import Prompting
from truetune.data.strict_json import RowError
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import InputError, quote


def prompt_as_trained(
    prompt: str | Sequence[Mapping[str, Any]], tokenizer: RowTokenizer, prompting: Prompting, place: str
) -> tuple[list[int], tuple[ExampleImage, ...]]:
    """Returns the tokens and the images of a text, or of a list of messages. `place` names the prompt in an error.

    A text gets the form, the system prompt and the tools that training had. Messages are taken as they are.
    """
    if not (prompt and isinstance(prompt, str | list | tuple)):
        raise InputError("is empty, or is neither a string nor a list of messages", "Give the model some text.", place)
    try:
        paths: dict[str, str] = {}
        if not isinstance(prompt, str):
            pinned, paths = with_pinned_images(prompt, reads_files=True)
            messages = parse_conversation(pinned, None, is_prompt=True).messages
        elif prompting.chat:
            messages = opening(in_form(prompt, prompting), prompting.system)
        else:
            return text_tokens(in_form(prompt, prompting), tokenizer, prompting), ()
        return tokenizer.encode_prompt(Conversation(messages, prompting.tools), paths)
    except RowError as error:
        raise InputError(error.problem, error.fix, place) from None


def answer_to_score(
    prompt: str | Sequence[Message], answer: str, tokenizer: RowTokenizer, prompting: Prompting, tools: Any = None
) -> list[int]:
    """Returns the tokens that a reward model reads: a prompt, or parsed messages, then an answer and its stop token.

    They are training's, wherever the answer could have been a row's. A model may also write nothing, or special tokens.
    """
    if prompting.chat and tokenizer.template:
        messages = opening(in_form(prompt, prompting), prompting.system) if isinstance(prompt, str) else list(prompt)
        asked = Conversation(messages, tools or prompting.tools)
        if asked.images:
            raise RowError("the prompt has an image, and a reward model reads only text", "Use another scorer.")
        before = tokenizer.encode_prompt(asked)[0]
        [stop] = tokenizer.encode([tokenizer.template.answer_stop.token])
        tokens = [*before, *tokenizer.encode_as_text(answer), *stop]
        with suppress(RowError):
            last = tokenizer.encode_conversation(asked.answered({"content": answer}))[-1]
            tokens = last.tokens[: last.mask.rindex(1) + 1]
    else:
        text = in_form(prompt if isinstance(prompt, str) else prompt[-1]["content"], prompting)
        own = tokenizer.encode_as_text(answer)
        if prompting.takes_bos and own == tokenizer.encode([answer])[0]:
            with suppress(RowError):
                own = tokenizer.continuation(text, answer, "answer")[1]
        tokens = [*text_tokens(text, tokenizer, prompting), *own, tokenizer.eos_id]
    if len(tokens) > tokenizer.max_seq_len:
        raise RowError(
            f"the prompt and the answer are {len(tokens):,} tokens, and it takes {tokenizer.max_seq_len:,}",
            "Shorten the prompt, or allow fewer new tokens.",
        )
    return tokens


def with_pinned_images(messages: Sequence[Any], reads_files: bool) -> tuple[list[Any], dict[str, str]]:
    """Returns someone's messages with their images as a manifest's parts, and each image's path by its hash.

    An image is OpenAI's `image_url` with a data URL; or with `reads_files`, also a part that has a `path`.
    """
    paths = {}

    def pinned(part: Any) -> Any:
        if not (isinstance(part, dict) and part.get("type") in ("image", "image_url")):
            return part
        source = part.get("image_url") or part.get("path")
        source = str(source.get("url") if isinstance(source, dict) else source)
        if not source.startswith("data:") and (not reads_files or source.lower().startswith("http")):
            raise RowError(f"the image {quote(source)} is no data URL, and isn't fetched", "Send it as a data URL.")
        sha256 = hashlib.sha256(read_image(source, part.get("sha256"))).hexdigest()
        paths[sha256] = source
        return image_part(sha256, sha256)

    def with_parts(message: Any) -> Any:
        has_parts = isinstance(message, dict) and isinstance(message.get("content"), list)
        return message | {"content": list(map(pinned, message["content"]))} if has_parts else message

    return list(map(with_parts, messages)), paths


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
