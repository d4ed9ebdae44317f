"""Finds rows that stand out by the losses that a run has recorded. It needs no model; `truetune audit` does better."""

import numpy as np

from truetune.runs.checkpoints.visits import read_visits
from truetune.runs.folder import RunFolder
from truetune.runs.results.row_losses import read_row_losses

LEAST_LOSS = 3.0  # summed over a target's tokens: the model gives such a target under 5%
DEVIATIONS = 4  # above the median loss for each token, in robust standard deviations
FEWEST_EXAMPLES = 20


def outliers(folder: RunFolder, kept_step: int) -> dict[str, float]:
    """Returns the examples whose loss stayed far above the others', each with its loss for each token, highest first.

    Of training, only the visits in the second half of the run count, since before that the model knows too little.
    """
    late = read_visits(folder, kept_step // 2 + 1, kept_step).group_by("id", use_threads=False)
    trained = late.aggregate([("loss", "mean"), ("count", "max")])
    found = _outliers(trained["id"].to_numpy(), trained["loss_mean"].to_numpy(), trained["count_max"].to_numpy())
    if validated := read_row_losses(folder, kept_step):
        found = _outliers(np.array(list(validated), object), *np.array(list(validated.values())).T) | found
    return dict(sorted(found.items(), key=lambda each: -each[1]))


def _outliers(ids: np.ndarray, losses: np.ndarray, counts: np.ndarray) -> dict[str, float]:
    if len(ids) < FEWEST_EXAMPLES:
        return {}
    means = losses / np.maximum(counts, 1)
    median = np.median(means)
    deviation = 1.4826 * np.median(np.abs(means - median))  # of a normal distribution with that median deviation
    stands_out = (losses >= LEAST_LOSS) & (means > max(median + DEVIATIONS * deviation, 1.5 * median))
    return dict(zip(ids[stands_out].tolist(), means[stands_out].tolist(), strict=True))
