"""Remembers slow results within one command, so that the trials of a sweep share them."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
KEPT = 4  # how many results of each kind are remembered


class Memo:
    """A small cache of function results. For each kind of result, it keeps those that were used most recently."""

    def __init__(self) -> None:
        self._results: dict[str, dict[str, Any]] = {}

    def get(self, kind: str, compute: Callable[..., T], *arguments: Any, key: object = None) -> T:
        """Returns `compute(*arguments)`, or the remembered result of an earlier call with the same `kind`.

        Two calls match if the `repr` of their arguments is equal; or, if `key` is given, the `repr` of that.
        """
        results = self._results.setdefault(kind, {})
        name = repr(arguments if key is None else key)
        results[name] = results.pop(name) if name in results else compute(*arguments)  # moves it to the end
        if len(results) > KEPT:
            del results[next(iter(results))]
        return results[name]
