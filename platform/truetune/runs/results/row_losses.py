"""Each validation example's loss, kept for every validation, and whether the loss has really fallen between two."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from truetune.evaluation.intervals import change
from truetune.runs.folder import RunFolder, read_json, write_json

FORMAT_VERSION = 1


def write_row_losses(folder: RunFolder, step: int, losses: Mapping[str, tuple[float, int]]) -> None:
    """Saves a validation's losses. `losses` has each example's sum and count of tokens or answers, by its id."""
    write_json(folder.losses_at(step), {"format_version": FORMAT_VERSION, "losses": dict(sorted(losses.items()))})


def read_row_losses(folder: RunFolder, step: int) -> dict[str, tuple[float, int]]:
    """Returns what `write_row_losses` saved, or nothing if the file is gone."""
    path = folder.losses_at(step)
    return read_json(path)["losses"] if path.exists() else {}


def loss_results(folder: RunFolder, step: int, prompt_of: Callable[[str], Hashable]) -> dict[str, Any]:
    """Returns the summary's `loss_change` and `loss_improved`, or neither if the losses of step 0 weren't kept.

    The loss has improved if it fell even without the prompt that gained the most.
    """
    before, after = (read_row_losses(folder, each) for each in (0, step))
    if not (ids := sorted(before.keys() & after.keys())):
        return {}
    # A model that writes its own answers writes another number of tokens each time, so those count by their mean.
    is_alike = all(before[each][1] == after[each][1] for each in ids)
    sizes = [before[each][1] if is_alike else 1 for each in ids]
    old, new = (
        [side[each][0] * size / side[each][1] for each, size in zip(ids, sizes, strict=True)]
        for side in (before, after)
    )
    prompts = list(map(prompt_of, ids))
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
    changes = np.sort(np.bincount([numbers[prompt] for prompt in prompts], np.subtract(new, old)))
    others = changes[1:] if len(changes) > 1 else changes
    return {"loss_change": change(old, new, prompts, sizes), "loss_improved": bool(others.sum() < 0)}
