"""The part of a step's key that changes from step to step. The loop computes it as it trains, and `--from` ahead."""

from truetune.data.randomness import digest

NO_STEPS = "start"  # the `steps_key` before step 1


def next_steps_key(earlier: str, content: str, rate: float) -> str:
    """Returns the hash of the steps so far, given that of the earlier ones. It is empty once any step's is."""
    return earlier and content and digest(earlier, content, float(rate))
