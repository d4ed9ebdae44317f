"""`truetune export`: finds the model, and writes it as GGUF with a Modelfile beside it."""

import re
import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from rich.filesize import decimal

from truetune.cli.running import warn
from truetune.errors import InputError, quote, refusing, refusing_model
from truetune.preflight.candidates import saved_prompting
from truetune.preflight.named_models import find_named, run_of
from truetune.runs.outputs.unrounded import unrounded_tensors
from truetune.runs.sweeps import run_named
from truetune.storage.location import Location, locate
from truetune.storage.outputs import Output, check_places, drafting, refusal

HEADER_BYTES = 4096
FILE_TYPE = re.compile(rb"general\.file_type\x04\0\0\0(.)", re.DOTALL)  # the key, the code for uint32, and its low byte


def export_model(model: str, output: str, type: str, overwrite: bool, force: bool, trust_remote_code: bool) -> None:
    file = locate(output)
    if file.is_dir() or '"' in file.name or not file.name.isprintable():
        raise InputError(f"--gguf: {quote(output, 300)} is a folder or no plain name. Name a file, such as model.gguf.")
    weights = Output("--gguf", file, overwrite or force)
    check_places([weights], {})
    weights.require_start(b"GGUF")
    with ExitStack() as stack:
        base, record = find_named(model, trust_remote_code, stack), run_of(model)

        from transformers import AutoConfig

        from truetune.data.tokenize.loading import load_tokenizer
        from truetune.export.gguf.writing import check_export, write_gguf

        with refusing_model(f"MODEL: {model}", f"MODEL: {model} can't be loaded", "Name another."):
            config = AutoConfig.from_pretrained(base.folder, trust_remote_code=trust_remote_code)
            load_tokenizer(base)
        export = check_export(base, config, type, "--gguf", saved_prompting(model, base))
        if weights.is_protected() and _has_another_type(file, type):
            raise refusal(weights)
        modelfile = export.modelfile(file.name)
        beside = _modelfile_for(file, modelfile, overwrite)
        check_places([beside], {file: "the GGUF file"})
        name = record.job.name if record else locate(model).absolute().name
        run, say = run_named(locate(model)), partial(print, file=sys.stderr)
        unrounded = unrounded_tensors(run, base, stack, say) if run.record.is_file() else None
        stack.enter_context(refusing(f"{file}: can't be written", "Free some space, or name another file.", OSError))
        with drafting([beside, weights]) as [modelfile_draft, weights_draft]:
            write_gguf(export, name, weights_draft, unrounded)
            modelfile_draft.write_bytes(modelfile)
    warn(export.warnings)
    print(f"{file}: {decimal(file.stat().st_size)} in {type}")
    print(f"With llama.cpp: llama-server --model {shlex.quote(str(file))}")
    print(f"With Ollama: ollama create my-model --file {shlex.quote(str(beside.path))}")


def _has_another_type(file: Location, type: str) -> bool:
    """Returns whether a GGUF file's first bytes show another type, which saves writing all the weights to compare."""
    from gguf import LlamaFileType

    with file.open("rb") as opened:
        found = FILE_TYPE.search(opened.read(HEADER_BYTES))
    return (
        found is not None and ord(found[1]) != LlamaFileType["ALL_F32" if type == "f32" else f"MOSTLY_{type.upper()}"]
    )


def _modelfile_for(file: Location, content: bytes, overwrite: bool) -> Output:
    """Returns `Modelfile` beside the GGUF file; or, if that name is taken, one that is named after the GGUF file.

    Even with --overwrite, the Modelfile of another GGUF file keeps its name.
    """
    from truetune.export.gguf.modelfile import from_line

    usual = Output("--gguf", file.parent / "Modelfile", overwrite)
    if not usual.path.exists():
        return usual
    held = usual.path.read_bytes() if usual.path.is_file() else b""
    if held == content or (overwrite and from_line(file.name).encode() in held.splitlines()):
        return usual
    named = replace(usual, path=file.parent / f"{file.name.removesuffix('.gguf')}.Modelfile")
    if named.is_protected() and named.path.read_bytes() != content:
        raise refusal(named)
    return named
