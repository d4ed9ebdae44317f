"""Finds reasons why a model can't take the fast path, from its config and modules alone.

This needs no weights, so it can run before training. The parity check finds the remaining reasons by running the model.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from truetune.errors import InputError, private_part
from truetune.model.weights.architecture import text_body
from truetune.model.weights.token_rows import frozen_layer

# A path is a way to run the model. These are their names in run.json, fastest first.
FAST = "fast"  # examples are packed end to end, and a shared prefix is computed once
UNSHARED = "unshared"  # examples are packed, but share nothing
UNPACKED = "unpacked"  # one example at a time, with our kernels
PLAIN = "plain"  # one example at a time, in the model's own eager code
# What a warning says of each slower path.
COSTS = {
    UNSHARED: "computes shared prefixes anew",
    UNPACKED: "runs one example at a time, with the fast path's kernels",
    PLAIN: "takes the slower plain path",
}


@dataclass(frozen=True)
class Obstacle:
    """A reason why a model can't take the fast path."""

    path: str  # the fastest path that the model can still take
    reason: str  # a clause that follows "because"

    def warning(self, who: str, refuses_plain: bool) -> str:
        """Returns a warning about this obstacle, whose subject is `who`, such as "This model".

        With `refuses_plain`, raises an InputError instead if only the plain path is left.
        """
        if refuses_plain and self.path == PLAIN:
            raise InputError(
                f"train.require_fast_path: {who.lower()} would take the plain path, because {self.reason}. "
                "Set it to false to train all the same, at several times the cost on a GPU."
            )
        return f"{who} {COSTS[self.path]}, because {self.reason}."


def known_obstacle(model: Any, longest: int) -> Obstacle | None:
    """Returns what keeps the model off the fast path on examples of up to `longest` tokens, or None."""
    config = model.config.get_text_config()
    body = text_body(model)
    private_part("transformers:PreTrainedModel._can_set_attn_implementation")  # raises if this release lacks it
    if not body._can_set_attn_implementation():
        return Obstacle(PLAIN, "it doesn't use transformers' attention interface")
    if type(frozen_layer(model.get_output_embeddings())) is not nn.Linear:
        return Obstacle(PLAIN, "its output head isn't a plain linear layer")
    if longest > (getattr(config, "attention_chunk_size", None) or longest):
        return Obstacle(PLAIN, "its attention works in chunks that are shorter than the longest example")
    # The parity check would miss the cases below, which show only in examples longer than its own.
    if getattr(config, "attn_temperature_tuning", False):
        return Obstacle(UNPACKED, "its attention is scaled by a token's position in the micro-batch")
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            limit = settings.get("original_max_position_embeddings") or config.max_position_embeddings
            if longest > limit:
                return Obstacle(UNPACKED, "its rotary embedding would change with a pack's longest example")
    kinds = getattr(config, "layer_types", None) or ()
    if "linear_attention" in kinds or any(isinstance(part, nn.Conv1d) for part in body.modules()):
        # A model with no attention, such as Mamba, doesn't tell its layers of the packed batch.
        path = UNSHARED if hasattr(config, "num_attention_heads") else UNPACKED
        return Obstacle(path, "some of its layers carry a state from token to token")
    return None
