"""Writes a job file that is ready to run on manifests that were just imported."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from truetune.data.images.processor import Processor
from truetune.data.manifest import open_manifest
from truetune.data.tokenize.cache import TokenCache
from truetune.errors import ManifestError
from truetune.job.model_files import ModelFiles
from truetune.job.named_template import BUILT_IN, read_template
from truetune.job.schema import Data, Lora, ManifestPin, Split
from truetune.preflight.model_info import ModelInfo, read_model_info
from truetune.storage.location import locate

TEXT_MODEL, IMAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"

OBJECTIVES = {
    "preferences": "preference: {loss: dpo}  # start from a model that is already fine-tuned",
    "feedback": "kto: {}  # start from a model that is already fine-tuned",
}


@dataclass(frozen=True)
class StarterData:
    """What an import has found of its rows."""

    pins: Mapping[Split, ManifestPin]  # with the manifests' final paths
    drafts: Mapping[Split, Path]  # the temporary files that hold them until the import ends
    prompt_template: str | None
    suits: Literal["targets", "labels", "preferences", "feedback"] = "targets"  # what the rows are
    longest_side: int = 0  # of any image, in pixels


def usual_model(data: StarterData) -> str:
    return IMAGE_MODEL if data.longest_side else TEXT_MODEL


def starter_job(name: str, model: str, base: ModelFiles, data: StarterData) -> tuple[str, list[str]]:
    """Returns the text of a job file for the manifests, and warnings for the user.

    The manifests are tokenised, to find a chat template that can render every row and a length that holds every row.
    """
    pins, drafts = data.pins, data.drafts
    if is_one_tile := _fit_one_tile(base, data.longest_side):
        base = replace(base, processor_kwargs={"do_image_splitting": False})
    usual_length = Data.model_fields["max_seq_len"].default
    longest = 0
    refusals: list[ManifestError] = []  # one for each template that failed, the model's own first
    for template in (None, *BUILT_IN):
        info = read_model_info(replace(base, chat_template=template and read_template(template)), usual_length, Lora())
        try:
            longest = longest_row(info, pins, drafts)
            break
        except ManifestError as error:
            refusals.append(error)
    notes = []
    if not longest:
        template = None
        notes.append(f"`truetune check` will refuse this job: {refusals[0]}")
    elif template:
        first = refusals[0]
        notes.append(f"The job sets model.chat_template to {template}, since on {first.place}: {first.problem}.")
    length = max(longest, usual_length)
    if info.context and length > info.context:
        length = info.context
        if longest > length:
            notes.append(
                f"The longest row is {longest:,} tokens, but the model was made for {length:,}. "
                "Set data.overlength to exclude, or choose another model."
            )
    lines = [f"name: {_quoted(name)}", "model:", f"  name: {_quoted(model)}"]
    if base.revision:
        lines.append(f"  revision: {_quoted(base.revision)}")
    if template:
        lines.append(f"  chat_template: {template}")
    if is_one_tile:
        lines.append("  processor_kwargs: {do_image_splitting: false}  # each image fits in one tile")
    lines.append("data:  # a relative path starts at the directory that the command runs in")
    for split, pin in pins.items():
        lines += [f"  {split}:", f"    path: {_quoted(pin.path)}", f'    sha256: "{pin.sha256}"']
    if data.prompt_template:
        lines.append(f"  prompt_template: {_quoted(data.prompt_template)}")
    lines += [f"  max_seq_len: {length}", "lora: {r: 16, alpha: 32}  # leave out to train every weight"]
    if data.suits in OBJECTIVES:
        lines.append(OBJECTIVES[data.suits])
    if data.suits == "labels" and not data.longest_side:
        lines.append("# classify: {}  # a head that always gives one of the labels, with its probability")
    lines += ["train:  # left out, epochs and learning_rate follow from the method and the data", "  batch_size: 8"]
    lines += ["  lr_scheduler: wsd  # so that `train --from` can add epochs or data", ""]
    return "\n".join(lines), notes


def _fit_one_tile(base: ModelFiles, longest_side: int) -> bool:
    """Returns whether the processor would enlarge images of this size only to cut them into tiles."""
    if not (longest_side and (processor := Processor.of(base.folder))):
        return False
    settings = processor.loaded.image_processor
    return (
        bool(getattr(settings, "do_image_splitting", False)) and longest_side <= settings.max_image_size["longest_edge"]
    )


def longest_row(info: ModelInfo, pins: Mapping[Split, ManifestPin], drafts: Mapping[Split, Path]) -> int:
    """Returns the number of tokens in the manifests' longest example.

    Each manifest is read from its temporary file in `drafts`, but errors call it by its final path in `pins`.
    """
    cache = TokenCache.of(info.tokenizer, None)
    longest = 0
    for split, pin in pins.items():
        chunks = open_manifest(split, pin.model_copy(update={"path": str(drafts[split])}), None).chunks
        for table in cache.tables(
            [replace(chunk, path=pin.path, folder=locate(pin.path).resolve().parent) for chunk in chunks]
        ):
            longest = max(longest, int(table["length"].to_numpy().max()))
    return longest


def _quoted(text: str) -> str:
    """Returns the text as a YAML string in double quotes."""
    return json.dumps(text, ensure_ascii=False)
