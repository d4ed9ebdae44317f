"""The hash that pins a loss function which a program passes in, and which so has no file of its own."""

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

PLAIN = bool | int | float | str | bytes | None
MOST_ENTRIES = 1000  # of a dict or a tensor whose content counts; a pin is computed at every step


def function_pin(function: Callable[..., Any]) -> str:
    """Hashes a function's code, the functions of its own module that it calls, and the numbers and strings it reads.

    Comments and line numbers don't count, and neither does the content of a list, or of a large dict or tensor.
    """
    own = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    parts = _parts(function, getattr(own, "__module__", None), seen=set())
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _parts(thing: Any, module: str | None, seen: set[int]) -> Iterator[str]:
    """Yields the texts that identify the thing. Code outside the `module` counts by its name alone."""
    if isinstance(thing, PLAIN):
        yield repr(thing)
    elif isinstance(thing, frozenset):  # whose order differs between processes
        yield from sorted(map(repr, thing))
    elif isinstance(thing, tuple):
        for each in thing:
            yield from _parts(each, module, seen)
    elif id(thing) not in seen:
        seen.add(id(thing))
        yield from _parts(_contents(thing, module), module, seen)


def _contents(thing: Any, module: str | None) -> tuple[Any, ...]:
    """Returns what a function, its code or another object is made of."""
    if inspect.iscode(thing):
        return thing.co_code, thing.co_consts, thing.co_names
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, tuple(sorted(thing.keywords.items()))
    if inspect.ismethod(thing):
        return thing.__func__, thing.__self__
    if inspect.isfunction(thing) and thing.__module__ == module:
        closure = []
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                closure.append(cell.cell_contents)
        read = tuple(thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__)
        return thing.__code__, thing.__defaults__, tuple((thing.__kwdefaults__ or {}).items()), tuple(closure), read
    if type(thing).__module__ == module:  # such as an nn.Module of the user's
        methods = tuple(each for each in vars(type(thing)).values() if inspect.isfunction(each))
        return methods, tuple(getattr(thing, "__dict__", {}).items())
    if isinstance(thing, Tensor | np.ndarray) and math.prod(thing.shape) <= MOST_ENTRIES:
        return (repr(thing.tolist()),)
    if isinstance(thing, Mapping) and len(thing) <= MOST_ENTRIES:
        return tuple(thing.items())
    if not (callable(thing) or inspect.ismodule(thing)):  # such as the settings that argparse returns
        attributes = getattr(thing, "__dict__", {}).items()
        return type(thing).__name__, *(each for each in attributes if isinstance(each[1], PLAIN))
    return (getattr(thing, "__name__", type(thing).__name__),)


def _names(code: Any) -> list[str]:
    """Returns the names that the code looks up, and those of the functions inside it."""
    return [*code.co_names, *(name for each in code.co_consts if inspect.iscode(each) for name in _names(each))]
