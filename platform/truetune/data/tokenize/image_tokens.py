"""Puts each image's tokens into a rendered conversation, and finds them again among the token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from truetune.data.conversation import Message
from truetune.data.examples import ExampleImage
from truetune.data.images.processor import ImageText, Processor
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ChatTemplateError
from truetune.errors import quote

NO_PROCESSOR = "Name a model that sees, such as HuggingFaceTB/SmolVLM-256M-Instruct."


@dataclass(frozen=True)
class _Shown:
    message: int  # its position in the conversation
    sha256: str
    path: str
    text: ImageText


class ImageTokens:
    """The images of one conversation. With none, it changes nothing."""

    def __init__(
        self, messages: Sequence[Message], paths: Mapping[str, str], processors: Sequence[Processor | None]
    ) -> None:
        """`paths` has each image's path by its hash. `processors` are the model's, and then any teacher's."""
        self._processor, self._shown = processors[0], list[_Shown]()
        for position, message in enumerate(messages):
            for sha256 in (image["sha256"] for image in message.get("images", ())):
                text = _text_for_all(processors, paths[sha256], sha256)
                self._shown.append(_Shown(position, sha256, paths[sha256], text))

    def expanded(self, text: str, before: int | None = None) -> str:
        """Returns the template's text with each image's tokens. It has the messages `before` a position, or all."""
        if not (self._shown and self._processor):
            return text
        shown = [each for each in self._shown if before is None or each.message < before]
        first, *pieces = text.split(self._processor.token)
        if len(pieces) != len(shown):
            raise ChatTemplateError(
                f"the chat template writes {quote(self._processor.token)} {len(pieces)} times for {len(shown)} images",
                "Delete that token from the row's text, or set {setting} to a template that has a place for images.",
            )
        return first + "".join(each.text.text + piece for each, piece in zip(shown, pieces, strict=True))

    def among(self, tokens: list[int], encode: Callable[[list[str]], list[list[int]]]) -> tuple[ExampleImage, ...]:
        """Returns the images that are in these tokens, which may be the first turns alone."""
        if not (self._shown and self._processor):
            return ()
        placeholder = self._processor.placeholder
        places, images = np.flatnonzero(np.array(tokens) == placeholder), []
        for each, own in zip(self._shown, encode([each.text.text for each in self._shown]), strict=True):
            if not (count := own.count(placeholder)):
                raise RowError(
                    f"the tokenizer doesn't give an image the id {placeholder}, which the model expects", NO_PROCESSOR
                )
            if len(places):
                images.append(ExampleImage(each.sha256, each.path, int(places[0]), count, each.text.grid))
                places = places[count:]
        if len(places):
            raise RowError("the conversation's text holds the model's token for images", "Spell it otherwise.")
        return tuple(images)


def _text_for_all(processors: Sequence[Processor | None], path: str, sha256: str) -> ImageText:
    texts = []
    for who, processor in zip(("model", "teacher"), processors, strict=False):
        if processor is None:
            raise RowError(f"the row has an image, and the {who} has no processor for images", NO_PROCESSOR)
        texts.append(processor.text_of(path, sha256))
    if texts[-1] != texts[0]:
        raise RowError(
            f"the teacher gives the image {quote(path, 300)} other tokens than the student does",
            "Name a teacher that has the student's processor.",
        )
    return texts[0]
