"""Turns a checkpoint that is already quantised into a dense copy on this machine, which all else then reads."""

import json
import re
import shutil
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from truetune import compat
from truetune.errors import InputError, quote, refusing_model
from truetune.job.model_cache import cache_folder
from truetune.job.model_files import LICENCE_FILES, SMALL_FILES, ModelFiles
from truetune.storage.local import LocalPath

METHODS = ("bitsandbytes", "fp8", "mxfp4")  # those that transformers undoes with no other package
SCALES = re.compile(r"scale|absmax|quant_state|SCB")
NOT_OF_WEIGHTS = re.compile(r"(input|activation|\b[kv]|kv)_scale|\bmtp\b")  # scales of no weight that is loaded


def method_of(config: dict[str, Any], base: ModelFiles) -> str | None:
    """Returns how a config says that its weights are quantised. Refuses a way that can't be undone."""
    if not (settings := config.get("quantization_config")):
        return None
    settings = settings if isinstance(settings, dict) else {}
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
    if method in METHODS:
        return method
    raise InputError(
        f"{base.name}: is quantised with {quote(method)}, and only bitsandbytes, FP8 and MXFP4 can be undone here. "
        "Name the model that it was made from. To train that in 4 bits, set model.quantize to nf4."
    )


def dense(base: ModelFiles) -> ModelFiles:
    """Returns the same model in a folder of dense weights. Making that folder holds the whole model in memory."""
    config = json.loads((base.folder / "config.json").read_bytes())
    if not (base.has_weights and (method := method_of(config, base))):
        return base
    files = sorted({path for pattern in base.patterns for path in base.folder.glob(pattern)})
    made_from = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    entry = LocalPath(cache_folder((made_from, version("transformers"))))
    with FileLock(entry / ".lock"):
        if not (entry / "dense").exists():
            with (entry / "dense").new_folder() as draft:
                _save_dense(base, method, draft)
                _copy_small_files(base.folder, draft)
                del config["quantization_config"]
                (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return replace(base, folder=entry / "dense")


def _copy_small_files(source: Path, target: Path) -> None:
    """Copies a model's configs, tokenizer and licence, but not the index of its weights."""
    for pattern in SMALL_FILES + LICENCE_FILES:
        for path in source.glob(pattern):
            if path.is_file() and not path.name.endswith(".index.json"):
                shutil.copyfile(path, target / path.name)


def _save_dense(base: ModelFiles, method: str, folder: Path) -> None:
    """Loads a quantised model with transformers, and saves it in `folder` with dense weights."""
    import transformers

    from truetune.model.weights.architecture import auto_class

    options: dict[str, Any] = {"trust_remote_code": base.trust_remote_code}
    problem = f"{base.name}: its {method} weights can't be made dense"
    with refusing_model(base.name, problem, "Name the model that it was made from."):
        config = transformers.AutoConfig.from_pretrained(base.folder, **options)
        if method == "bitsandbytes":
            compat.bitsandbytes()
            options["device_map"] = "cpu"
        else:  # or a node with a GPU would keep them as they are
            config.quantization_config["dequantize"] = True
        options |= {"config": config, "use_kernels": False, "output_loading_info": True}
        model, report = auto_class(config).from_pretrained(base.folder, **options)
        # transformers would fill a weight that it didn't find with random numbers, and use codes without their scales.
        unused = [name for name in report["unexpected_keys"] if SCALES.search(name) and not NOT_OF_WEIGHTS.search(name)]
        if strays := sorted([*report["missing_keys"], *unused]):
            raise ValueError(f"transformers expects another layout, as for {strays[0]}")
        if method == "bitsandbytes":
            model.dequantize()
        compat.save_dequantised(model, folder)
