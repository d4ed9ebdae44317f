"""Compiles the C kernels in c/ for this processor on first use, caches the library, and calls its functions."""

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
    """The C kernels couldn't be compiled or loaded. The message is the compiler's first error, if it gave one."""


@dataclass(frozen=True)
class Library:
    """The compiled C kernels, loaded into this process."""

    functions: ctypes.CDLL
    compiler: str  # the compiler's version, which a run records because the trained weights depend on it


@functools.cache
def library() -> Library:
    """Returns the C kernels, compiling them if the cache lacks them. Raises NotCompiled if that fails.

    If the compiler has no OpenMP, as Apple's hasn't, each kernel runs on one thread.
    """
    with suppress(NotCompiled):
        return _compiled("-fopenmp")
    return _compiled()


def use_threads(count: int) -> None:
    """Sets how many threads a kernel runs on, for the whole process."""
    call("use_threads", count)


def _compiled(*flags: str) -> Library:
    """Builds and loads the library with these extra flags. It is cached by command, processor and source."""
    compiler = os.environ.get("CC") or "cc"
    source = "".join(path.read_text("utf-8") for path in SOURCES)
    try:
        command = [*shlex.split(compiler), *FLAGS, *flags, "-x", "c", "-"]
        # The predefined macros identify the compiler and the processor's instruction sets.
        macros = _run([*command, "-dM", "-E"], "")
        name = hashlib.sha256(repr((command, sorted(macros.splitlines()), source)).encode()).hexdigest()[:32]
        file = cached_assets_path("truetune", "kernels", "compiled") / f"{name}.so"
        if not file.exists():
            with tempfile.TemporaryDirectory() as scratch:
                _run([*command, "-lm", "-o", f"{scratch}/kernels.so"], source)
                LocalPath(file).write_atomically(Path(scratch, "kernels.so").read_bytes(), shared=True)
        functions = ctypes.CDLL(str(file))
        # Mark the file as in use only now: loading closes the file, which would release the lock that marks it.
        usage.use(LocalPath(file))
        return Library(functions, "".join(re.findall(r'__VERSION__ "(.*)"', macros)) or compiler)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        faults = re.findall(r".*error.*", getattr(error, "stderr", ""))
        raise NotCompiled(faults[0] if faults else first_line(error)) from None


def call(function: str, *arguments: Tensor | float | None) -> int:
    """Calls a C function of the library by name, and returns its integer result, if it has one.

    A tensor is passed as its address, None as a null pointer, an int as a long and a float as a double. Nothing checks
    shapes or dtypes here, so the caller must.
    """
    converted = [_FOR_C.get(type(each), _address)(each) for each in arguments]
    return getattr(library().functions, function)(*converted)


def _address(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def _run(command: list[str], source: str) -> str:
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
