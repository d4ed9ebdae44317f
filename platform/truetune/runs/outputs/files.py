"""Makes a run's `model/` from its adapter and its `gguf/` from that, and checks its outputs against the record."""

from collections.abc import Callable
from contextlib import ExitStack

from truetune.data.prompting import PROMPTING
from truetune.errors import InputError, quote, refusing
from truetune.export.floats import SHORT_NAMES
from truetune.export.merge.adapters import read_adapter
from truetune.export.merge.merging import check_merge
from truetune.export.merge.writing import write_merge
from truetune.job.hashes import hash_files, mismatches
from truetune.job.model_files import ModelFiles
from truetune.runs.folder import RunFolder
from truetune.runs.outputs.unrounded import unrounded_tensors
from truetune.runs.record import finished_record, write_record
from truetune.runs.results.card import CARD, card
from truetune.runs.results.summary import read_summary
from truetune.runs.verification import recorded_base
from truetune.storage.location import files_in

GGUF_FILE = "model.gguf"


def merge_adapter(folder: RunFolder, base: ModelFiles, dtype: str | None) -> list[str]:
    """Writes `model/`, in a `dtype` as a job names it, and returns any warnings."""
    with folder.adapter.local_copy() as adapter, folder.model.new_folder() as output:
        merge = check_merge(base, [read_adapter(str(folder.adapter), adapter)], dtype and SHORT_NAMES[dtype])
        return write_merge(merge, output).warnings


def restore_model(folder: RunFolder) -> bool:
    """Merges a finished run's adapter again if its `model/` is gone, and returns whether it did."""
    record = finished_record(folder)
    has_model = folder.model.exists() and "model" in record.outputs  # a kill may have come between the two
    if has_model or record.is_withheld or "adapter" not in record.outputs or not folder.adapter.exists():
        return False
    require_whole(folder, "adapter")
    with refusing(f"{folder.model}: is gone, and can't be merged again", "Restore it, or the base.", InputError):
        base = recorded_base(record)
    merge_adapter(folder, base, record.saved_dtype)
    (folder.model / PROMPTING).write_atomically(record.prompting.to_json().encode())
    (folder.model / CARD).write_atomically(card(record, read_summary(folder), is_adapter=False).encode())
    write_record(folder, record, outputs=record.outputs | {"model": hash_files(folder.model)})
    return True


def export_gguf(folder: RunFolder, type: str, say: Callable[[str], None]) -> list[str]:
    """Writes a finished run's `gguf/`, unless it is there in this type. Returns any warnings."""
    record = finished_record(folder)
    if record.gguf == type and folder.gguf.exists():
        return []
    if foreign := files_in(folder.gguf).keys() - record.outputs.get("gguf", {}).keys() - {GGUF_FILE, "Modelfile"}:
        name = min(foreign)
        raise InputError(f"export.gguf: {folder.gguf} would be replaced, and holds {quote(name)}. Move that elsewhere.")
    if "gguf" in record.outputs and folder.gguf.exists():  # such as an edited Modelfile
        require_whole(folder, "gguf")
    from transformers import AutoConfig

    from truetune.export.gguf.writing import check_export, write_gguf

    say(f"Writing the model as a GGUF file in {type}.")
    require_whole(folder, "model")
    trusts = record.job.model.trust_remote_code
    with folder.model.local_copy() as model, folder.gguf.new_folder() as draft, ExitStack() as copies:
        config = AutoConfig.from_pretrained(model, trust_remote_code=trusts)
        base = ModelFiles(str(folder.model), None, model, trusts, new_tokens=tuple(record.job.model.new_tokens))
        export = check_export(base, config, type, "export.gguf", record.prompting)
        write_gguf(export, record.job.name, draft / GGUF_FILE, unrounded_tensors(folder, base, copies, say))
        (draft / "Modelfile").write_bytes(export.modelfile(GGUF_FILE))
        hashes = hash_files(draft)
    write_record(folder, record, gguf=type, outputs=record.outputs | {"gguf": hashes})
    return export.warnings


def require_whole(folder: RunFolder, output: str) -> None:
    """Raises unless an output has the hashes that the run ended with. Its card is the user's to edit."""
    outputs = finished_record(folder).outputs
    recorded = {name: sha256 for name, sha256 in outputs[output].items() if name != CARD}
    if faults := mismatches(folder.path / output, recorded):
        can_merge = output == "model" and "adapter" in outputs
        fix = "Delete that folder, and it is merged again" if can_merge else "Restore it from a copy"
        fix = "Delete that folder, and `truetune train` writes it again" if output == "gguf" else fix
        raise InputError(f"{folder.path / output}: is not what the run made, since {faults[0]}. {fix}.")
