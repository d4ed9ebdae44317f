"""Deletes what a finished run doesn't need."""

from collections.abc import Collection

from truetune.runs.checkpoints.store import INDEX
from truetune.runs.folder import RunFolder
from truetune.runs.outputs.files import require_whole
from truetune.runs.record import finished_record


def prune(folder: RunFolder, needed: Collection[str]) -> None:
    """Deletes a finished run's checkpoints and what goes with them. It raises instead unless its weights are whole.

    `needed` has the paths of checkpoints that other runs start from.
    """
    with folder.lock():
        require_whole(folder, "adapter" if "adapter" in finished_record(folder).outputs else "model")
        for name in [path.name for path in folder.checkpoints.glob("*step-*")]:
            if str((folder.checkpoints / name).resolve()) not in needed:
                (folder.checkpoints / name).discard(str(folder.scratch("checkpoint")), INDEX)
        folder.start_logprobs.remove_tree()
        (folder.diagnosis / "gradients").remove_tree()
