"""Finds the values of a row that an import doesn't read, however deep they lie."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from truetune.data.importing.fields import Route, opened

# Each item of another array, such as a question's options, is about itself and not about the row's answer.
_ABOUT_THE_ROW = re.compile(
    r"(.*[_. ])?(annotation|response|result|score|feedback|review|rating|evaluation|vote|reaction|judge?ment"
    r"|event|attachment|file|media|asset)s?"
)
_NAMING_KEYS = ("name", "key", "from_name", "question_name")  # as in Langfuse's {"name": "thumbs", "value": 0}
_ELSEWHERE = ("history", "drafts", "predictions", "suggestions")  # earlier states, and a model's guesses
_MAX_DEPTH = 64


class Unused(NamedTuple):
    keys: tuple[str, ...]  # from the column down to the value, without indexes
    words: tuple[str, ...]  # the keys, and any names that objects along the way give themselves
    value: Any

    @property
    def path(self) -> str:
        return ".".join(self.keys)

    def name_to_ignore(self, columns: Collection[object] = ()) -> str:
        """Returns its key; or its whole path, where ignoring that key would also drop a column or a message's text."""
        key = self.keys[-1]
        return self.path if key in columns or key in ("value", "text", "content", "type") else key


def unused_in(values: Mapping[str, Any], read: Collection[Route], ignored: Collection[str]) -> Iterator[Unused]:
    """Yields each unread object or array, and then all that is inside it. `ignored` are keys or paths."""
    passed = {route[:length] for route in read for length in range(len(route))}

    def inside(holder: Any, route: Route, at: Unused) -> Iterator[Unused]:
        if len(route) > _MAX_DEPTH:
            return
        if isinstance(holder, Mapping):
            own = [holder[key] for key in _NAMING_KEYS if route and isinstance(holder.get(key), str)][:1]
            for key, value in holder.items():
                found = Unused((*at.keys, str(key)), (*at.words, *own, str(key)), value)
                is_ignored = ignored and any(name.strip().casefold() in ignored for name in (str(key), found.path))
                if not is_ignored and not (own and key in _NAMING_KEYS):
                    yield from visit((*route, key), found)
        elif isinstance(holder, list):
            name = at.keys[-1].casefold()
            # Beside a chosen item lie other answers; but Label Studio's "result" has the parts of one annotation.
            has_others = route in passed and name != "result"
            for index, item in enumerate(holder):
                is_a_reply = isinstance(item, Mapping) and {"user_id", "value"} <= item.keys()  # an annotator's
                is_own = not has_others and (isinstance(item, str) or is_a_reply or _ABOUT_THE_ROW.fullmatch(name))
                if is_own or (*route, index) in passed:
                    yield from visit((*route, index), at._replace(value=item))

    def visit(route: Route, found: Unused) -> Iterator[Unused]:
        if route in read or found.value is None or (route not in passed and found.keys[-1] in _ELSEWHERE):
            return
        found = found._replace(value=opened(found.value))
        if route not in passed:
            yield found
        yield from inside(found.value, route, found)

    return inside(values, (), Unused((), (), values))
