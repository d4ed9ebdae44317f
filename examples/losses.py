"""Losses to copy. Name one in a job, as in `loss: {function: examples/losses.py:weighted}`, or pass it to a Session.

Each takes one example, and returns the sum over its supervised tokens. docs/own-loss.md has the rules.
"""

SMOOTHING = 0.1


def weighted(logprobs, metadata):
    """Cross-entropy, times the `weight` in the row's metadata. Every row must have one."""
    return -float(metadata["weight"]) * logprobs.sum()


def label_smoothing(logprobs, logits):
    """Cross-entropy against a target that spreads SMOOTHING of its probability evenly over the vocabulary."""
    of_any_token = logits.log_softmax(-1).mean(-1)
    return -((1 - SMOOTHING) * logprobs + SMOOTHING * of_any_token).sum()
