"""Finds the mean reward among the many figures that a trainer of reinforcement learning logs."""

import re
from collections.abc import Collection

# What the reward function gave, before any KL penalty: in verl, and in TRL's PPO and RLOO.
_OF_TRAINING = re.compile(r"(?:train/)?(?:critic/score/mean|objective/scores|ppo/mean_scores)")
# A validation's mean over all samples of one data source: in verl, in its early releases, and in OpenRLHF.
_MEAN_AT = r"val-(?:core|aux)/(.+)/{}/mean@\d+"
_OF_KEYS = {
    "val_reward": re.compile(_MEAN_AT.format("reward") + r"|val/test_score/(.+)|eval_(.+)_pass1"),
    "val_accuracy": re.compile(_MEAN_AT.format("acc")),
}
# verl also prints a validation as wrapped text, in which a name and its number may be on different lines.
_OF_PROSE = {"val_reward": re.compile(r"eval_(.+)_pass1")}
_OF_PREFERENCES = frozenset(["margin", "margins", "chosen"])
_OF_A_PASS = re.compile(r"(?i)\bepoch \[")


def standard_names(names: Collection[str], is_record: bool) -> dict[str, str]:
    """Returns the trainer's own name for each standard one that it has, such as `reward`: `critic/score/mean`.

    A validation of several data sources has no one mean, so each gets a name such as `val_reward/gsm8k`.
    """
    own = next(filter(_OF_TRAINING.fullmatch, names), None)
    found = {"reward": own} if own else {}
    for standard, pattern in (_OF_KEYS if is_record else _OF_PROSE).items():
        sources = {match[match.lastindex or 0]: name for name in names if (match := pattern.fullmatch(name))}
        found |= {f"{standard}/{source}" if len(sources) > 1 else standard: name for source, name in sources.items()}
    return {standard: name for standard, name in found.items() if standard not in names}


def are_of_preferences(words: Collection[str]) -> bool:
    """Returns whether a line's rewards are a reward model's scores of chosen and rejected answers."""
    return not _OF_PREFERENCES.isdisjoint(words)


def is_pass_over_a_rollout(title: str) -> bool:
    """Returns whether a bar with rewards counts the micro-batches within one step, as "Train epoch [1/1]" does."""
    return bool(_OF_A_PASS.search(title))
