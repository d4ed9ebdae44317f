"""Checks the adapter that a job trains further, `model.adapter`, against the job's base model and its LoRA."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from truetune.errors import InputError, quote
from truetune.export.merge.adapters import PREFIX, WEIGHTS, Adapter, read_adapter
from truetune.export.merge.merging import made_for_another
from truetune.export.merge.quantisation import quantisation_in
from truetune.job.base_model import find_model
from truetune.job.model_files import ModelFiles
from truetune.job.named_template import template_in
from truetune.job.schema import Job, Lora
from truetune.preflight.checkpoint_adapter import LoraCheckpoint
from truetune.preflight.model_info import ModelInfo
from truetune.preflight.named_models import find_adapter, run_of
from truetune.runs.record import PinnedAdapter, RunRecord
from truetune.runs.sweeps import run_named
from truetune.runs.verification import recorded_job
from truetune.storage.location import locate

KEY = "model.adapter"
MERGE_IT = "Merge it with `truetune merge`, and name the result as model.name."


@dataclass(frozen=True)
class StartAdapter:
    """The adapter that a job's LoRA starts from, with its weights in memory."""

    adapter: Adapter  # its folder may be a temporary one that is gone by now
    weights: bytes = field(repr=False)
    chat_template: str | None
    pin: PinnedAdapter
    is_qlora: bool  # whether it was trained on a 4-bit base
    job: Job | None = None  # of the run that made it

    @staticmethod
    def of(name: str, base: ModelFiles) -> "StartAdapter":
        """Reads the adapter, run or checkpoint that `name` names. Raises if no job on `base` can train it further."""
        with ExitStack() as copies:
            try:
                checkpoint = LoraCheckpoint.named(name)
                adapter = _of_checkpoint(name, checkpoint, copies) if checkpoint else find_adapter(name, copies)
            except InputError as error:
                raise InputError(f"{KEY}: {error}") from None
            weights = (adapter.folder / WEIGHTS).read_bytes()
            template = template_in(adapter.folder)
            is_qlora = bool(checkpoint.record.job.model.quantize if checkpoint else quantisation_in(adapter.folder))
        settings = adapter.settings
        if checkpoint:
            files = checkpoint.files
            path = checkpoint.path
            parent: RunRecord | None = checkpoint.record
        else:
            files = {WEIGHTS: hashlib.sha256(weights).hexdigest()}
            path = run_named(locate(name)).path
            parent = run_of(name)
        # PEFT features that a job's LoRA doesn't have, each with a value that is true if the adapter uses it.
        variants = {name: getattr(settings, name) for name in ("rank_pattern", "alpha_pattern", "target_parameters")}
        renamed_copies = [each for key, each in adapter.copies.items() if each.name != PREFIX + key]
        variants["tensors of the base"] = adapter.in_place or renamed_copies
        if used := [variant for variant, value in variants.items() if value]:
            raise InputError(f"{KEY}: {name} has {used[0]}, which a job can't train on. {MERGE_IT}")
        if other := made_for_another(adapter, base):
            raise InputError(f"{KEY}: {other.problem}. Set model.name and model.revision to its base.")
        pin: dict[str, Any] = {
            "name": str(path.resolve()) if path.exists() else name,
            "pin": hashlib.sha256(json.dumps([settings.r, settings.lora_alpha]).encode() + weights).hexdigest(),
            "files": files,
            "parent_run_id": parent.run_id if parent else None,
        }
        return StartAdapter(
            adapter,
            weights,
            template,
            PinnedAdapter(**pin),
            is_qlora,
            parent.job if parent else None,
        )

    def applied_to(self, job: Job) -> Job:
        """Returns the job with the adapter's rank, scale, kind and targets. Raises if `lora` sets others."""
        lora = job.lora or Lora()
        settings = self.adapter.settings
        own: dict[str, Any] = {"r": settings.r, "alpha": float(settings.lora_alpha)}
        own |= {"use_rslora": settings.use_rslora, "use_dora": settings.use_dora}
        if conflicts := [name for name in own if name in lora.model_fields_set and getattr(lora, name) != own[name]]:
            name = conflicts[0]
            ours, theirs = (json.dumps(each).removesuffix(".0") for each in (getattr(lora, name), own[name]))
            raise InputError(f"lora.{name} is {ours}, but that of {self.adapter.name} is {theirs}. Leave it out.")
        if "target_modules" not in lora.model_fields_set and not lora.exclude_modules:
            is_narrowed = settings.layers_to_transform is not None or settings.exclude_modules
            is_listed = isinstance(settings.target_modules, list) and not is_narrowed
            modules = [module for module, _ in self.adapter.factors]
            own["target_modules"] = sorted(settings.target_modules or ()) if is_listed else sorted(modules)
        if not lora.modules_to_save:
            own["modules_to_save"] = sorted({name.rpartition(".")[0] for name in self.adapter.copies}) or None
        return job.model_copy(update={"lora": lora.model_copy(update=own)})

    def with_its_template(self, base: ModelFiles) -> ModelFiles:
        """Returns the base with the chat template that the adapter was trained under, unless the job names one."""
        if base.chat_template or self.chat_template in (None, template_in(base.folder)):
            return base
        return replace(base, chat_template=self.chat_template)

    def check(self, job: Job, base: ModelFiles, info: ModelInfo, trained_tokens: tuple[int, ...]) -> list[str]:
        """Raises unless the job trains exactly the adapter's weights, in the same shapes. Returns warnings."""
        assert job.lora
        name = self.adapter.name
        weights = dict(info.module.named_parameters())
        from truetune.model.weights.lora import stored_name  # it imports torch

        ours = {stored_name(key).removeprefix(PREFIX): tuple(x.shape) for key, x in weights.items() if ".lora_" in key}
        factors = self.adapter.factors.items()
        theirs = {f"{module}.{part}": each.shape for (module, _), parts in factors for part, each in parts.items()}
        if different := [key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)]:
            key = min(different)
            raise InputError(
                f"{KEY}: {key} is {theirs.get(key, 'absent')} in {name}, whose targets are "
                f"{quote(self.adapter.settings.target_modules, 200)}, but {ours.get(key, 'absent')} in this job, whose "
                f"lora.target_modules is {quote(job.lora.target_modules, 200)}. Leave that and "
                f"lora.exclude_modules out; or: {MERGE_IT}"
            )
        self._check_whole_modules(info)
        rows = self.adapter.settings.trainable_token_indices or []
        if isinstance(rows, list):  # PEFT takes one list of ids, or one for each module
            rows = {"embedding": rows} if rows else {}
        for ids in rows.values():
            if tuple(ids) != trained_tokens:
                raise InputError(
                    f"{KEY}: {name} trained the rows of the tokens {ids}, and this job would train those of "
                    f"{list(trained_tokens)}. Give it the same model.new_tokens and chat template; or: {MERGE_IT}"
                )
        if (arguments := self.job and self.job.model.processor_kwargs) and job.model.processor_kwargs is None:
            raise InputError(
                f"{KEY}: {name} saw its images through model.processor_kwargs {quote(arguments, 300)}. "
                "Give this job the same, or others if the change is meant."
            )
        if self.is_qlora and not job.model.quantize:
            return [f"{name} was trained on the base in 4 bits. To go on in the same way, set model.quantize to nf4."]
        return []

    def _check_whole_modules(self, info: ModelInfo) -> None:
        """Raises unless the job trains each of the adapter's `modules_to_save`, and tied weights are equal in it."""
        from safetensors.torch import load

        from truetune.model.weights.lora import whole_weights

        trained = whole_weights(info.module)
        name = self.adapter.name
        stored = load(self.weights) if self.adapter.copies else {}
        for key, copy in self.adapter.copies.items():
            if key not in trained or tuple(trained[key].shape) != copy.shape:
                raise InputError(
                    f"{KEY}: {name} holds {key} whole, as {copy.shape}, and this job trains no such weight. Leave "
                    f"lora.modules_to_save out and give it the same model.new_tokens; or: {MERGE_IT}"
                )
            for tied in (other for other in trained if trained[other] is trained[key]):
                if tied not in self.adapter.copies or not stored[copy.name].equal(stored[PREFIX + tied]):
                    raise InputError(f"{KEY}: {name} trained {key} apart from {tied}, to which it is tied. {MERGE_IT}")


def _of_checkpoint(name: str, checkpoint: LoraCheckpoint, copies: ExitStack) -> Adapter:
    """Returns the checkpoint as an adapter, in a folder that lasts as long as `copies`."""
    model = recorded_job(checkpoint.record).model
    template = None
    if model.adapter and not model.chat_template and "model.chat_template" in checkpoint.record.identity:
        template = StartAdapter.of(model.adapter, find_model(model)).chat_template  # its run took this one over
    folder = Path(copies.enter_context(TemporaryDirectory(prefix=".truetune-")))
    checkpoint.write_adapter(folder, template)
    return read_adapter(name, folder)
