"""Reads other tools' marks for "don't learn this", and refuses those that a manifest can't express."""

import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from truetune.data.importing.feedback import Feedback
from truetune.data.importing.fields import number_in
from truetune.data.importing.unused import Unused, unused_in
from truetune.data.strict_json import RowError
from truetune.errors import printable, quote

# On a message or a part: the value that means "learn it". Each is some trainer's word.
LEARN_WHEN = {
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], 1),
    **dict.fromkeys(["train", "training", "trainable"], 1),
    "masked": 0,
}
HARMLESS = {"eot": 1, "ipython": 0, "closed": 1, "prefix": 0, "done": 1}  # flags, at the value that says nothing
_ABOUT_LOSS = re.compile(r"train(?!er)|mask|loss|weight|learn|label|candidates|rejected")
_ABOUT_USE = re.compile(r"skip|ignore|exclude|keep|drop")
_MEDIA = re.compile(r"(image|img|video|audio)s?(_?(url|path|file)s?)?|pixel_values")
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/.*|(iVBORw0KGgo|/9j/4)[\w+/=]{20}.*|<PIL\..*"  # or Base64 of a PNG or a JPEG
    r"|[^\n]*\.(png|jpe?g|gif|webp|bmp|tiff?|heic|avif|dcm|wav|mp3|flac|ogg|opus|m4a|aac|mp4|mov|avi|mkv|webm)([?#]\S*)?",
    re.IGNORECASE | re.DOTALL,
)
_DECORATION = re.compile(r"avatar|icon|logo|thumbnail|profile", re.IGNORECASE)
_BOOKKEEPING = ("timestamp", "modelidx", "gen_ai.message.index")  # numbers that say nothing about learning


def is_empty(value: Any) -> bool:
    return value is None or value != value or value in ("", [], {}, "[]")


def is_learned(extra: Mapping[str, Any], what: str) -> bool | None:
    """Returns what the marks among the extra keys of an assistant's message or part say, or None if there are none."""
    said: dict[bool, str] = {}
    for key, value in extra.items():
        number = number_in(value)
        if key in LEARN_WHEN and number in (0, 1):
            said[number == LEARN_WHEN[key]] = key
        elif key in LEARN_WHEN:
            raise RowError(
                f"{what} has {key} {quote(value)}, but it can only be learned or not. {way_on(key, '0 or 1')}"
            )
        elif key in _BOOKKEEPING:
            continue
        elif (key not in HARMLESS or number != HARMLESS[key]) and _may_be_a_mark(key, value):
            raise RowError(
                f"{what} has {quote(key)}: {quote(value)}, which may say what to learn. {way_on(key, 'weight: 0 or 1')}"
            )
    if len(said) > 1:
        raise RowError(f"the {said[True]} and the {said[False]} of {what} disagree. Keep one of them.")
    return next(iter(said), None)


def refuse_rejected(extra: Mapping[str, Any], ignored: Collection[str]) -> None:
    """Raises if the extra keys of an assistant's message say that people rejected it."""
    if found := next(filter(Feedback().rejects, unused_in(extra, (), ignored)), None):
        raise RowError(
            f"an assistant's message has {quote(found.path)}: {quote(found.value)}, which marks it as a bad one. "
            f"{way_on(found.name_to_ignore(), 'weight: 0')}"
        )


def refuse_media(extra: Mapping[str, Any], what: str) -> None:
    """Raises if a key is named for images, audio or video, or holds their bytes."""
    for key, value in extra.items():
        has_bytes = isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
        if (has_bytes or _MEDIA.fullmatch(key)) and not is_empty(value):
            raise _only_text(f"{what} has {quote(key)}", key)


def refuse_media_file(found: Unused, what: str, columns: Collection[object] = ()) -> None:
    """Raises if a value, whatever its name, is the path, the address or the content of an image, a sound or a video."""
    if not isinstance(found.value, str) or _DECORATION.search(found.path):
        return
    text = found.value.strip()[:2000]
    if _MEDIA_FILE.fullmatch(text) and text.count(" ") < 6:  # more is a sentence that ends with a file's name
        raise _only_text(
            f"{what} has an image, a sound or a video in {quote(found.path)}, {quote(text)}",
            found.name_to_ignore(columns),
        )


def _only_text(cause: str, key: str) -> RowError:
    return RowError(
        f"{cause}, and its text may mean nothing without that. For a column of images, pass "
        f"--image {printable(shlex.quote(key))}; sounds and videos can't be trained on. "
        f"To train on the text alone, pass {ignoring(key)}."
    )


def is_mark(key: str) -> bool:
    """Returns whether a key's name is about what is learned."""
    return bool(_ABOUT_LOSS.search(key) or _ABOUT_USE.search(key))


def _may_be_a_mark(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        inside = {str(name).casefold(): item for name, item in value.items() if item is not None}
        return bool(_ABOUT_LOSS.search(key)) or any(
            name in LEARN_WHEN
            or (_may_be_a_mark(name, item) if isinstance(item, dict) else is_mark(name) and number_in(item) in (0, 1))
            for name, item in inside.items()
        )
    is_flag = isinstance(value, int | float) or str(value).casefold() in ("true", "false", "yes", "no", "0", "1")
    return (is_flag and not (isinstance(value, str) and key == "id")) or bool(_ABOUT_LOSS.search(key))


def ignoring(key: str) -> str:
    """Returns the flag that leaves out a key, safe to paste into a shell."""
    return f"--ignore {printable(shlex.quote(key))}"


def way_on(key: str, mark: str | None) -> str:
    """Returns the end of an error about a key: how to correct it, or to go on without it."""
    go_on = f"pass {ignoring(key)}"
    return f"Make it {mark}; or, to learn the text anyway, {go_on}." if mark else f"If that doesn't matter, {go_on}."
