"""Writes a job file that is ready to run on manifests that were just imported."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from truetune.data.manifest import open_manifest
from truetune.data.tokenize.cache import TokenCache
from truetune.errors import ManifestError
from truetune.job.model_files import ModelFiles
from truetune.job.named_template import BUILT_IN, read_template
from truetune.job.schema import Data, Lora, ManifestPin, Split
from truetune.preflight.model_info import ModelInfo, read_model_info


def starter_job(
    name: str,
    model: str,
    base: ModelFiles,
    pins: Mapping[Split, ManifestPin],
    drafts: Mapping[Split, Path],
    prompt_template: str | None,
    has_preferences: bool = False,
) -> tuple[str, list[str]]:
    """Returns the text of a job file for the manifests, and warnings for the user.

    `pins` has the manifests' final paths, and `drafts` the temporary files that hold them until the import ends. The
    manifests are tokenised, to find a chat template that can render every row and a length that holds every row.
    """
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
    lines.append("data:  # a relative path starts at the directory that the command runs in")
    for split, pin in pins.items():
        lines += [f"  {split}:", f"    path: {_quoted(pin.path)}", f'    sha256: "{pin.sha256}"']
    if prompt_template:
        lines.append(f"  prompt_template: {_quoted(prompt_template)}")
    lines += [f"  max_seq_len: {length}", "lora: {r: 16, alpha: 32}  # leave out to train every weight"]
    if has_preferences:
        lines.append("preference: {loss: dpo}  # start from a model that is already fine-tuned")
    lines += ["train:  # left out, epochs and learning_rate follow from the method and the data", "  batch_size: 8"]
    lines += ["  lr_scheduler: wsd  # so that `train --from` can add epochs or data", ""]
    return "\n".join(lines), notes


def longest_row(info: ModelInfo, pins: Mapping[Split, ManifestPin], drafts: Mapping[Split, Path]) -> int:
    """Returns the number of tokens in the manifests' longest example.

    Each manifest is read from its temporary file in `drafts`, but errors call it by its final path in `pins`.
    """
    cache = TokenCache.of(info.tokenizer, None)
    longest = 0
    for split, pin in pins.items():
        chunks = open_manifest(split, pin.model_copy(update={"path": str(drafts[split])}), None).chunks
        for table in cache.tables([replace(chunk, path=pin.path) for chunk in chunks]):
            longest = max(longest, int(table["length"].to_numpy().max()))
    return longest


def _quoted(text: str) -> str:
    """Returns the text as a YAML string in double quotes."""
    return json.dumps(text, ensure_ascii=False)
