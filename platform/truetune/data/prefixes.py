"""Hashes of examples' prefixes, called marks. They tell the plan which examples begin alike, without any tokens.

Marks only decide which examples share a pack. The forward pass finds shared prefixes from the tokens themselves.
"""

import numpy as np

from truetune.data.randomness import mix

# The prefix lengths that are hashed: 16, 24, 32, 48 and so on. An example's mark at a depth is the hash of that many
# first tokens, or 0 if the example isn't longer than that.
DEPTHS = np.array([size << shift for shift in range(9) for size in (16, 24)])
LEAST_SHARED = int(DEPTHS[0])


def prefix_marks(tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns the marks of N examples, as uint32[N, len(DEPTHS)].

    `tokens` holds the examples end to end: example i is `tokens[offsets[i] : offsets[i + 1]]`.
    """
    starts = offsets[:-1]
    lengths = np.diff(offsets)
    # A prefix's hash is the sum of a hash of each (position, token), so one running sum gives every mark.
    positions = np.arange(len(tokens)) - np.repeat(starts, lengths)
    terms = mix(positions.astype(np.uint64) << np.uint64(32) ^ tokens.astype(np.uint64), 0)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    marks = (sums[np.minimum(starts[:, None] + DEPTHS, len(tokens))] - sums[starts, None]).astype(np.uint32) | 1
    return np.where(lengths[:, None] > DEPTHS, marks, np.uint32(0))


def telling(marks: np.ndarray) -> np.ndarray:
    """Returns only the columns of `marks` that can matter: the depths at which some two examples share a prefix."""
    for depth, column in enumerate(marks.T):
        if np.diff(np.sort(column[column > 0])).all():
            return marks[:, :depth].copy()
    return marks.copy()


def shared_with_previous(marks: np.ndarray) -> np.ndarray:
    """Returns, for each example, how many first tokens its marks show that it shares with the example before."""
    alike = np.logical_and.accumulate((marks[1:] == marks[:-1]) & (marks[1:] > 0), axis=1)
    return np.append(0, np.append(0, DEPTHS)[alike.sum(1)])


def most_shared_with_previous(marks: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """Returns, for each example, how many first tokens it may share with the example before.

    A common prefix ends somewhere between the last depth at which two marks agree and the next depth. This is the far
    end of that range, or the end of the shorter prompt if that comes first. `prompts` has the prompts' lengths.
    """
    least = shared_with_previous(marks)
    next_depths = np.append(DEPTHS, prompts.max())[np.searchsorted(DEPTHS, least, side="right")]
    shorter_prompts = np.minimum(prompts, np.roll(prompts, 1))
    return np.where(least > 0, np.maximum(least, np.minimum(next_depths, shorter_prompts)), 0)
