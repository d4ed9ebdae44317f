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

import torch
from huggingface_hub import cached_assets_path
from torch import Tensor

from truetune.errors import first_line
from truetune.storage import usage
from truetune.storage.local import LocalPath

SOURCES = [
    Path(__file__).with_name("c") / f"{name}.c"
    for name in ("matmul", "packed", "few_rows", "rows", "lora", "attention", "recurrent")
]
FLAGS = "-O3 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd -fPIC -shared".split()
# A function that C exports, with its result's type, its name and its parameters.
PROTOTYPE = re.compile(r"^(void|long) (\w+)\(([^)]*)\)", re.MULTILINE)
NUMBERS: dict[str, Any] = {"void": None, "long": ctypes.c_long, "double": ctypes.c_double}
ELEMENTS = {"float": torch.float32, "long": torch.int64, "int": torch.int32, "char": torch.uint8, "void": None}


class NotCompiled(Exception):
    """The C kernels couldn't be compiled or loaded. The message is the compiler's first error, if it gave one."""


@dataclass(frozen=True)
class Library:
    """The compiled C kernels, loaded into this process."""

    functions: dict[str, Any]  # by name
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
        functions = _declared(ctypes.CDLL(str(file)), source)
        # Mark the file as in use only now: loading closes the file, which would release the lock that marks it.
        usage.use(LocalPath(file))
        return Library(functions, "".join(re.findall(r'__VERSION__ "(.*)"', macros)) or compiler)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        faults = re.findall(r".*error.*", getattr(error, "stderr", ""))
        raise NotCompiled(faults[0] if faults else first_line(error)) from None


def call(function: str, *arguments: Tensor | float | None) -> int:
    """Calls a C function of the library by name, and returns its integer result, if it has one.

    A tensor is passed as its address, and None as a null pointer. The number of arguments, their types and the
    tensors' dtypes are checked against the C code's own signature. Shapes and strides are the caller's to check.
    """
    declared = library().functions[function]
    if len(arguments) != len(declared.argtypes):  # ctypes would let extra ones pass
        raise TypeError(f"{function} takes {len(declared.argtypes)} arguments, and got {len(arguments)}")
    return declared(*arguments)


class _Pointer:
    """The type of a pointer among a function's `argtypes`. It takes a tensor on the CPU, or None."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype  # None for a `void *`

    def from_param(self, tensor: Tensor | None) -> ctypes.c_void_p | None:
        if tensor is None:
            return None
        if not tensor.is_cpu or self._dtype not in (None, tensor.dtype):
            raise TypeError(f"it takes {self._dtype} on the CPU, and got {tensor.dtype} on {tensor.device}")
        return ctypes.c_void_p(tensor.data_ptr())


def _declared(loaded: ctypes.CDLL, source: str) -> dict[str, Any]:
    """Returns the library's functions, each with the signature that it has in the source."""
    functions = {}
    for result, name, parameters in PROTOTYPE.findall(source):
        kinds: list[Any] = []
        for parameter in filter(None, parameters.split(",")):
            if "*" in parameter:
                kinds.append(_Pointer(ELEMENTS[parameter.partition("*")[0].split()[-1]]))
            else:
                kinds.append(NUMBERS[parameter.split()[0]])
        functions[name] = function = getattr(loaded, name)
        function.restype, function.argtypes = NUMBERS[result], kinds
    return functions


def _run(command: list[str], source: str) -> str:
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
