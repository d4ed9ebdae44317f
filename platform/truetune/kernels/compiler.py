"""Compiles the C in c/ for this processor on first use, keeps it in the cache, and calls it."""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path
from torch import Tensor

from truetune.errors import first_line
from truetune.storage import usage
from truetune.storage.local import LocalPath

SOURCES = [Path(__file__).with_name("c") / f"{name}.c" for name in ("matmul", "few_rows", "rows", "attention")]
FLAGS = "-O3 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd -fPIC -shared".split()
_FOR_C: dict[type, Any] = {int: ctypes.c_long, bool: ctypes.c_long, float: ctypes.c_double}


class NotCompiled(Exception):
    """Why there are no kernels."""


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    compiler: str  # its version, which is part of what makes the bytes


@functools.cache
def library() -> Library:
    """Returns the kernels. If the compiler has no OpenMP, as Apple's hasn't, each runs on one thread."""
    with suppress(NotCompiled):
        return _compiled("-fopenmp")
    return _compiled()


def use_threads(count: int) -> None:
    """Sets how many threads a kernel runs on, for the whole process."""
    call("use_threads", count)


def _compiled(*flags: str) -> Library:
    compiler = os.environ.get("CC") or "cc"
    source = "".join(path.read_text("utf-8") for path in SOURCES)
    try:
        command = [*shlex.split(compiler), *FLAGS, *flags, "-x", "c", "-"]
        macros = _run([*command, "-dM", "-E"], "")  # they name the compiler, and what the processor can do
        name = hashlib.sha256(repr((command, sorted(macros.splitlines()), source)).encode()).hexdigest()[:32]
        file = cached_assets_path("truetune", "kernels", "compiled") / f"{name}.so"
        if not file.exists():
            with tempfile.TemporaryDirectory() as scratch:
                _run([*command, "-lm", "-o", f"{scratch}/kernels.so"], source)
                LocalPath(file).write_atomically(Path(scratch, "kernels.so").read_bytes(), shared=True)
        functions = ctypes.CDLL(str(file))
        usage.use(LocalPath(file))  # after loading, which closes the file and so would end the lock on it
        return Library(functions, "".join(re.findall(r'__VERSION__ "(.*)"', macros)) or compiler)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        faults = re.findall(r".*error.*", getattr(error, "stderr", ""))
        raise NotCompiled(faults[0] if faults else first_line(error)) from None


def call(function: str, *arguments: Tensor | float | None) -> int:
    """Calls a C function. A tensor goes as its address, an int as a long, a float as a double; no shape is checked."""
    converted = [_FOR_C.get(type(each), _address)(each) for each in arguments]
    return getattr(library().functions, function)(*converted)


def _address(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def _run(command: list[str], source: str) -> str:
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
