"""Compiles the C in c/ for this processor on first use, keeps it in the cache, and calls it."""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import cached_assets_path
from torch import Tensor

from truetune.errors import first_line
from truetune.storage.local import LocalPath

SOURCES = [Path(__file__).with_name("c") / f"{name}.c" for name in ("matmul", "rows", "attention")]
FLAGS = "-O3 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd -fPIC -shared".split()


class NotCompiled(Exception):
    """Why there are no kernels."""


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    compiler: str  # its version, which is part of what makes the bytes


@functools.cache
def library() -> Library:
    compiler = os.environ.get("CC") or "cc"
    source = "".join(path.read_text("utf-8") for path in SOURCES)
    try:
        command = [*shlex.split(compiler), *FLAGS, "-x", "c", "-"]
        macros = _run([*command, "-dM", "-E"], "")  # they name the compiler, and what the processor can do
        name = hashlib.sha256(repr((command, sorted(macros.splitlines()), source)).encode()).hexdigest()[:32]
        file = cached_assets_path("truetune", "kernels", "compiled") / f"{name}.so"
        if not file.exists():
            with tempfile.TemporaryDirectory() as scratch:
                _run([*command, "-lm", "-o", f"{scratch}/kernels.so"], source)
                LocalPath(file).write_atomically(Path(scratch, "kernels.so").read_bytes(), shared=True)
        return Library(ctypes.CDLL(str(file)), "".join(re.findall(r'__VERSION__ "(.*)"', macros)) or compiler)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        faults = re.findall(r".*error.*", getattr(error, "stderr", ""))
        raise NotCompiled(faults[0] if faults else first_line(error)) from None


def call(function: str, *arguments: Tensor | float | None) -> int:
    """Calls a C function. A tensor goes as its address, an int as a long, a float as a double; no shape is checked."""
    return getattr(library().functions, function)(*map(_for_c, arguments))


def _for_c(value: Tensor | float | None) -> object:
    if isinstance(value, int):
        return ctypes.c_long(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return ctypes.c_void_p(None if value is None else value.data_ptr())


def _run(command: list[str], source: str) -> str:
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
