"""Checks that a model can be exported, and writes its GGUF file a tensor at a time, with a Modelfile."""

import copy
import math
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from truetune.data.prompting import Prompting
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import QUESTION, ChatTemplate
from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.data.tokenize.row_tokenizer import added_bos
from truetune.data.tokenize.served_template import served_templates
from truetune.errors import InputError, TruetuneError, quote
from truetune.export.assets import own_stops
from truetune.export.floats import narrow
from truetune.export.gguf.architectures import Architecture, GgufTensors, Unsupported
from truetune.export.gguf.modelfile import OllamaPrompt, chat_prompt, modelfile, text_prompt
from truetune.export.gguf.vocabulary import vocabulary
from truetune.export.stored import Stored, blocks, tensors_of_model
from truetune.job.model_files import ModelFiles
from truetune.model.weights.architecture import as_stored, loaded_as
from truetune.model.weights.dequantised import dense
from truetune.model.weights.loading import load_meta_model

OWN_TYPES = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0}
QUANTISER, QUANTISER_TYPES = "llama-quantize", ("q6_k", "q5_k_m", "q4_k_m", "q4_0")
ALWAYS_F32 = ("ffn_gate_inp", "position_embd")  # besides all vectors
GREEDY = {"general.sampling.temp": 0.0, "general.sampling.penalty_repeat": 1.0}  # llama.cpp's defaults for the file
ELSEWHERE = "Convert the model's folder with convert_hf_to_gguf.py from llama.cpp's sources, which knows more."


@dataclass(frozen=True)
class GgufExport:
    """An export that has passed the checks that need no weights."""

    base: ModelFiles
    type: str
    key: str  # the flag or the job's key that asked for it
    architecture: Architecture
    module: Any  # the model as transformers builds it, with no weights
    tokenizer_keys: dict[str, Any]
    ollama: OllamaPrompt
    stops: list[str]

    @property
    def warnings(self) -> list[str]:
        """What the file can't do, which matters or not by how it will be used."""
        warnings = []
        if not self.ollama.keeps_history:
            warnings.append(
                "A Modelfile can't write earlier turns as this chat template does, so Ollama gives the model only the "
                "latest question. For conversations, use llama-server."
            )
        context = self.architecture.settings["context_length"]
        if context < self.architecture.config.max_position_embeddings:
            warnings.append(
                f"llama.cpp has no sliding window for this model, so the file's context is the window's {context:,} "
                "tokens. For longer prompts, serve the model's folder in another way."
            )
        return warnings

    def modelfile(self, file_name: str) -> bytes:
        return modelfile(file_name, self.ollama, self.stops).encode()


def check_export(base: ModelFiles, config: Any, type: str, key: str, prompting: Prompting | None = None) -> GgufExport:
    """Returns the export, or refuses it. It reads no weights, so a job can be checked before it trains.

    A model from no run has no `prompting`.
    """
    if base.head:
        raise InputError(f"{key}: {base.name} gives labels or scores, and only a model that writes text is exported.")
    if type not in (*OWN_TYPES, *QUANTISER_TYPES):
        raise InputError(
            f"{key}: there is no type {quote(type)}. Choose from {', '.join([*OWN_TYPES, *QUANTISER_TYPES])}."
        )
    if type in QUANTISER_TYPES and not shutil.which(QUANTISER):
        raise InputError(
            f"{key}: {type} needs {QUANTISER}, which isn't on the PATH. Install llama.cpp, from conda-forge or "
            "Homebrew, or choose q8_0."
        )
    tokenizer = load_tokenizer(base)
    rows = config.get_text_config().vocab_size
    stops = [stop for stop in dict.fromkeys([*stop_ids(tokenizer), *own_stops(base, config)]) if stop < rows]
    template = ChatTemplate.of(tokenizer)
    asked = prompting or Prompting(chat=bool(template))
    chat = template if asked.chat else None
    opening = None
    with suppress(RowError):
        opening = chat.render([QUESTION], prompting=True) if chat else None
    adds_bos = added_bos(tokenizer) is not None and asked.takes_bos
    adds_bos = adds_bos and (opening is None or opening.startswith(tokenizer.bos_token))  # a chat gets no other
    # llama.cpp prints no special token, and a new one is part of an answer unless it is the template's.
    shown = [token for token in asked.new_tokens if token not in str(tokenizer.chat_template)]
    try:
        architecture = Architecture(config)
        keys = vocabulary(tokenizer, rows, stops, adds_bos, shown, opening)
        module = load_meta_model(replace(base, quantize=None, trained_tokens=()), copy.deepcopy(config), None).module
        architecture.names(as_stored(module, dict(module.named_parameters())))
        ollama = chat_prompt(chat, asked, tokenizer.bos_token if adds_bos else "") if chat else text_prompt(asked)
    except Unsupported as cause:
        raise InputError(f"{key}: {base.name} can't be exported, since {cause}. {ELSEWHERE}") from None
    for name, source in served_templates(template, prompting, bos="").items():  # llama.cpp adds the BOS to a text
        keys["tokenizer.chat_template" if name == "default" else f"tokenizer.chat_template.{name}"] = source
    return GgufExport(
        base, type, key, architecture, module, keys, ollama, [keys["tokenizer.ggml.tokens"][x] for x in stops]
    )


def _loaded_tensors(export: GgufExport, unrounded: dict[str, Stored] | None = None) -> dict[str, Stored]:
    """Returns the model's tensors, but for any that transformers ignores, such as an old buffer."""
    stored = unrounded or tensors_of_model(dense(export.base).folder)
    parameters = export.module.state_dict()
    return {name: stored[name] for name, (into, _) in loaded_as(export.module, stored).items() if into in parameters}


def write_gguf(export: GgufExport, name: str, file: Path, unrounded: dict[str, Stored] | None = None) -> None:
    """Writes the file. `name` is the model's, which it holds. `unrounded` tensors take the place of its files' own."""
    try:
        tensors = list(export.architecture.tensors(_loaded_tensors(export, unrounded)))
    except Unsupported as cause:
        raise InputError(f"{export.key}: {export.base.name} can't be exported, since {cause}. {ELSEWHERE}") from None
    if export.type in OWN_TYPES:
        return _write(export, tensors, export.type, name, file)
    with TemporaryDirectory(prefix=".truetune-", dir=file.parent) as scratch:
        exact = {"BF16": "bf16", "F16": "f16"}.get(tensors[0].parts[0].dtype, "f32")  # so that it is rounded only once
        whole = Path(scratch, "unquantised.gguf")
        _write(export, tensors, exact, name, whole)
        done = subprocess.run(
            [QUANTISER, whole.absolute(), file.absolute(), export.type], capture_output=True, errors="replace"
        )
    if done.returncode:
        said = " ".join(line for line in done.stderr.splitlines() if "failed" in line or "error" in line)
        raise TruetuneError(f"{QUANTISER} failed: {quote(said, 300)}. Upgrade llama.cpp, or choose q8_0.")


def _write(export: GgufExport, tensors: list[GgufTensors], type: str, name: str, file: Path) -> None:
    architecture = export.architecture.family.architecture
    extra = export.architecture.extra_tensors
    writer = gguf.GGUFWriter(file, architecture)
    # By "phi3" in the name, llama.cpp knows a tokenizer whose special tokens swallow the spaces after them.
    is_phi3 = architecture == "phi3" and export.tokenizer_keys["tokenizer.ggml.model"] == "llama"
    writer.add_name(
        f"{name} (Phi-3)"
        if is_phi3 and "<|endoftext|>" in export.tokenizer_keys["tokenizer.ggml.tokens"]
        else re.sub("(?i)(phi)-?3", r"\1_3", name)
    )
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type == "f32" else f"MOSTLY_{type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    settings = {f"{architecture}.{key}": value for key, value in export.architecture.settings.items()}
    for key, value in (GREEDY | settings | export.tokenizer_keys).items():
        is_count = isinstance(value, int) and not isinstance(value, bool)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    types = {tensor.name: _type_of(tensor, OWN_TYPES[type]) for tensor in tensors} | dict.fromkeys(extra, Type.F32)
    for each, shape in ({tensor.name: tensor.shape for tensor in tensors} | {x: extra[x].shape for x in extra}).items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, types[each])
        writer.add_tensor_info(each, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), types[each])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(_encoded(tensor.values(), types[tensor.name]))
        for values in extra.values():
            writer.write_tensor_data(values.astype(np.float32))
    finally:
        writer.close()


def _type_of(tensor: GgufTensors, wanted: Type) -> Type:
    if len(tensor.shape) < 2 or tensor.name.split(".")[-2] in ALWAYS_F32:
        return Type.F32
    return Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(values: np.ndarray, type: Type) -> np.ndarray:
    matrix = values.reshape(-1, values.shape[-1])
    parts = (matrix[rows] for rows in blocks(matrix.shape))
    return np.concatenate(
        [gguf.quantize(x, type) if type == Type.Q8_0 else narrow(x, type.name, is_trained=True)[0] for x in parts]
    )
