"""What keeps a model from the packed forward pass and shows without its weights. The parity check finds the rest."""

from typing import Any

from torch import nn

from truetune.errors import InputError


def known_obstacle(model: Any, longest: int) -> str | None:
    """Returns why the model has to take the plain path on examples of up to `longest` tokens, if it is known to."""
    config = model.config.get_text_config()
    parts = list(getattr(model.get_decoder(), "layers", model).modules())
    kinds = getattr(config, "layer_types", None) or ()
    if "linear_attention" in kinds or any(isinstance(part, nn.Conv1d) for part in parts):
        return "some of its layers carry a state from token to token"
    if not model._can_set_attn_implementation():
        return "it doesn't use transformers' attention interface"
    if any(getattr(part, "sinks", None) is not None for part in parts):
        return "its attention has sinks"
    if type(model.get_output_embeddings()) is not nn.Linear:
        return "its output head isn't a plain linear layer"
    # The rest differs only in examples that are longer than the parity check's.
    if longest > (getattr(config, "attention_chunk_size", None) or longest):
        return "its attention works in chunks that are shorter than the longest example"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention is scaled by a token's position in the micro-batch"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            limit = settings.get("original_max_position_embeddings") or config.max_position_embeddings
            if longest > limit:
                return "its rotary embedding would change with a pack's longest example"
    return None


def plain_path_warning(who: str, reason: str, is_refused: bool) -> str:
    """Returns the warning that a model takes the plain path, or raises it if the job refuses that."""
    if is_refused:
        raise InputError(
            f"train.require_fast_path: {who.lower()} would take the plain path, because {reason}. "
            "Set it to false to train all the same, at several times the cost on a GPU."
        )
    return f"{who} takes the slower plain path, because {reason}."
