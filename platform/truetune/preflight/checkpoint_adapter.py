"""Makes a PEFT adapter of a LoRA run's checkpoint, so that a job can go on from a run that stopped or failed."""

import copy
import json
from dataclasses import dataclass, replace
from pathlib import Path

from truetune.errors import InputError
from truetune.job.base_model import find_model
from truetune.preflight.model_info import read_model_info
from truetune.preflight.stop_tokens import unseen_stops
from truetune.runs.checkpoints.store import INDEX, Checkpoints
from truetune.runs.folder import RunFolder
from truetune.runs.record import RunRecord, read_record
from truetune.runs.verification import recorded_job
from truetune.storage.location import Location, locate


@dataclass(frozen=True)
class LoraCheckpoint:
    """An undamaged checkpoint of a run that trains LoRA."""

    record: RunRecord  # of its run
    path: Location

    @staticmethod
    def named(name: str) -> "LoraCheckpoint | None":
        """Returns the checkpoint that `name` points to, or the newest undamaged one if it is an unfinished run.

        Returns None for any other name, such as a finished run's or an adapter's.
        """
        path = locate(name).absolute()
        is_step = path.parent.name == "checkpoints"
        run = RunFolder(path.parent.parent if is_step else path)
        if not run.record.is_file() or (run.summary.exists() and not is_step):
            return None
        record = read_record(run)
        if not record.job.lora:
            raise InputError(f"{name}: the run trains every weight, so it has no adapter. Run its job again to finish.")
        checkpoints = Checkpoints(run, record.run_id)
        for step in reversed(checkpoints.steps()):
            if (not is_step or checkpoints.path(step).name == path.name) and not checkpoints.damage(step):
                return LoraCheckpoint(record, checkpoints.path(step))
        raise InputError(f"{name}: holds no whole checkpoint. Name another, or run its job again to finish it.")

    @property
    def files(self) -> dict[str, str]:
        """The SHA-256 of each of the checkpoint's weight files, by file name."""
        hashes = json.loads((self.path / INDEX).read_bytes())["sha256"]
        return {name: sha256 for name, sha256 in hashes.items() if name.startswith("weights")}

    def write_adapter(self, folder: Path, inherited_template: str | None) -> None:
        """Writes the checkpoint's weights into `folder` as a PEFT adapter, without loading the base model's weights.

        `inherited_template` is a chat template that the run took over from the adapter that it started from.
        """
        import torch

        from truetune.export.trained import export_trained
        from truetune.model.weights.loading import load_meta_model
        from truetune.train.state import saved_weights

        job = recorded_job(self.record)
        base = replace(find_model(job.model), peft_targets=self.record.peft_targets)
        base = replace(base, chat_template=base.chat_template or inherited_template)
        info = read_model_info(base, job.data.max_seq_len, job.lora)
        adapts_embedding, _ = info.adapted_ends
        stops = {} if adapts_embedding else unseen_stops(job, base, info, self.record.kinds)
        base = replace(base, trained_tokens=(*info.new_tokens, *stops.values()))
        model = load_meta_model(base, copy.deepcopy(info.config), job.lora)
        weights = saved_weights(self.path)
        if missing := model.trained.keys() - weights.keys():
            raise InputError(
                f"{self.path}: it has no {min(missing)}. Run its job again to finish it, and name the run."
            )
        for name, weight in model.trained.items():
            torch.utils.swap_tensors(weight, torch.nn.Parameter(weights[name]()))
        export_trained(model, base, folder)
