"""Drives an OpenEnv server from GRPO. It needs `pip install openenv-core`, and the server's address in OPENENV_URL.

    grpo:
      env: examples/openenv_game.py:reply
      rewards: [examples/openenv_game.py:reward]

Each row's `metadata` has the `seed` of its game. An environment is called with the whole conversation and keeps no
state, so this plays the model's moves again from that seed. Change `message` to your game's own fields.
"""

import os

from openenv.core import GenericEnvClient


def play(messages, metadata):
    """Returns the result of each of the model's moves."""
    with GenericEnvClient(base_url=os.environ["OPENENV_URL"]).sync() as game:
        game.reset(seed=metadata["seed"])
        return [game.step({"message": each["content"]}) for each in messages if each["role"] == "assistant"]


def reply(messages, metadata):
    last = play(messages, metadata)[-1]
    return None if last.done else last.observation["message"]


def reward(messages, metadata):
    return sum(each.reward or 0 for each in play(messages, metadata))
