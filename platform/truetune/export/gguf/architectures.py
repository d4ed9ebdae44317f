"""Turns a model's config and tensors into llama.cpp's. The `gguf` library has the architectures and the names.

What is here is where llama.cpp computes a family otherwise than transformers does. A setting that it can't follow is
refused, since the file would load and give other answers.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gguf
import numpy as np

from truetune.errors import quote
from truetune.export.stored import Stored
from truetune.storage.tensor_files import Shape

GELU = "gelu_pytorch_tanh"
OUTSIDE_THE_TEXT = re.compile(r"vision_(tower|model)|multi_modal_projector|\.connector\.")


class Unsupported(Exception):
    """Why llama.cpp wouldn't compute this model as transformers does."""


@dataclass(frozen=True)
class Family:
    architecture: str  # llama.cpp's name
    fixed: dict[str, Any] = field(default_factory=dict)  # settings that llama.cpp takes for granted
    keys: dict[str, str] = field(default_factory=dict)  # its own keys in the file, with the config's names
    rotates_pairs: bool = False  # where transformers rotates halves
    norms_add_one: bool = False
    full_attention_every: int = 0  # layers; with 0, llama.cpp has no sliding window for it


EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
GRANITE = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
GRANITE |= {"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"}
GEMMA = {"attention.sliding_window": "sliding_window", "final_logit_softcapping": "final_logit_softcapping"}
FAMILIES = {
    "llama": Family("llama", rotates_pairs=True),
    "mistral": Family("llama", rotates_pairs=True),
    "mixtral": Family("llama", keys=EXPERTS, rotates_pairs=True),
    "granite": Family("granite", keys=GRANITE, rotates_pairs=True),
    "smollm3": Family("smollm3", {"no_rope_layer_interval": 4}, rotates_pairs=True),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3", {"attention_bias": False}),
    "qwen3_moe": Family(
        "qwen3moe",
        {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"},
    ),
    "gemma2": Family(
        "gemma2",
        {"hidden_activation": GELU},
        GEMMA | {"attn_logit_softcapping": "attn_logit_softcapping"},
        norms_add_one=True,
        full_attention_every=2,
    ),
    "gemma3_text": Family("gemma3", {"hidden_activation": GELU}, GEMMA, norms_add_one=True, full_attention_every=6),
    "phi3": Family("phi3"),
    "olmo2": Family("olmo2", {"tie_word_embeddings": False}),
    "gpt2": Family("gpt2", {"activation_function": "gelu_new", "scale_attn_by_inverse_layer_idx": False}),
}


@dataclass(frozen=True)
class GgufTensors:
    """One of the file's tensors."""

    name: str
    parts: list[Stored]  # several, for experts that the model's files keep apart
    heads: int = 0  # whose rows go from halves to pairs
    transposed: bool = False
    offset: float = 0

    @property
    def shape(self) -> Shape:
        shape = self.parts[0].shape[::-1] if self.transposed else self.parts[0].shape
        return (len(self.parts), *shape) if "_exps" in self.name else shape

    def values(self) -> np.ndarray:
        values = np.stack([part.read().T if self.transposed else part.read() for part in self.parts])
        if self.heads:
            values = values.reshape(self.heads, 2, self.shape[0] // self.heads // 2, -1).swapaxes(1, 2)
        values = np.ascontiguousarray(values).reshape(self.shape)
        return values + np.float32(self.offset) if self.offset else values


class Architecture:
    def __init__(self, config: Any) -> None:
        """Raises Unsupported unless llama.cpp computes what this config describes."""
        self.config = text = config.get_text_config()
        if text.model_type not in FAMILIES or (
            getattr(config, "auto_map", None) and "transformers_modules" in type(config).__module__
        ):
            raise Unsupported(
                f"its architecture is {quote(text.model_type)}, and those known here are {', '.join(FAMILIES)}"
            )
        self.family = FAMILIES[text.model_type]
        self.head_width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        fixed = {"hidden_act": "silu"} | self.family.fixed
        if self.family.norms_add_one:  # llama.cpp knows the 27B models, whose scale differs, by their depth
            is_27b = text.num_hidden_layers == (46 if text.model_type == "gemma2" else 62)
            del fixed["hidden_act"]
            fixed["query_pre_attn_scalar"] = text.hidden_size // text.num_attention_heads if is_27b else self.head_width
            every = self.family.full_attention_every
            layers = range(1, text.num_hidden_layers + 1)
            fixed["layer_types"] = ["sliding_attention" if layer % every else "full_attention" for layer in layers]
        for name, value in fixed.items():
            if getattr(text, name, value) != value:
                raise Unsupported(f"its {name} is {quote(getattr(text, name))}, where llama.cpp has {quote(value)}")
        self.settings: dict[str, Any] = {}
        self.extra_tensors: dict[str, np.ndarray] = {}
        self._add_sizes()
        if text.model_type != "gpt2":
            self._add_rope()

    def names(self, own_names: Iterable[str]) -> dict[str, str]:
        """Returns llama.cpp's name for each tensor that the file needs, by its name in the model's files."""
        config = self.config
        architecture = self.family.architecture
        found = {}
        [kind] = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
        known = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
        for own in own_names:
            if OUTSIDE_THE_TEXT.search(own) or (config.tie_word_embeddings and own.endswith("lm_head.weight")):
                continue
            plain = re.sub(r"(?<=\.experts)\.\d+|(language|text)_model\.|^transformer\.", "", own)
            tries = [
                plain,
                f"model.{plain}",
                f"transformer.{plain}",
                plain.replace("block_sparse_moe.experts", "feed_forward.experts").removeprefix("model."),
            ]
            name = next(filter(None, (known.get_name(each, (".weight", ".bias")) for each in tries)), None)
            if not name:
                raise Unsupported(f"llama.cpp's {architecture} has no tensor for its {quote(own, 200)}")
            found[own] = name
        return found

    def tensors(self, stored: dict[str, Stored]) -> Iterator[GgufTensors]:
        """Yields the GGUF file's tensors, each with the stored tensors that it is made of."""
        config = self.config
        family = self.family
        found: dict[str, dict[int, Stored]] = {}  # by llama.cpp's name, and then by expert
        for own, name in self.names(stored).items():
            if not stored[own].is_float:
                raise Unsupported(f"its {quote(own, 200)} is stored as {stored[own].dtype}")
            expert = re.search(r"(?<=\.experts)\.(\d+)", own)
            found.setdefault(name, {})[int(expert[1]) if expert else 0] = stored[own]
        for name, parts in found.items():
            role = name.split(".")[-2]
            is_weight = name.endswith(".weight")
            heads = {"attn_q": config.num_attention_heads, "attn_k": self.settings["attention.head_count_kv"]}
            yield GgufTensors(
                name,
                [parts[number] for number in sorted(parts)],
                heads=heads.get(role, 0) if family.rotates_pairs else 0,
                transposed=config.model_type == "gpt2" and is_weight and name.startswith("blk.") and "norm" not in role,
                offset=1 if family.norms_add_one and role.endswith("norm") else 0,
            )

    def _add_sizes(self) -> None:
        config = self.config
        is_gpt2 = config.model_type == "gpt2"
        context = config.max_position_embeddings
        window = getattr(config, "sliding_window", 0) or 0
        slides = window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
        self.settings |= {
            "context_length": min(context, window) if slides and not self.family.full_attention_every else context,
            "block_count": config.num_hidden_layers,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.n_inner or 4 * config.hidden_size if is_gpt2 else config.intermediate_size,
            "vocab_size": config.vocab_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
            "attention.key_length": self.head_width,
            "attention.value_length": self.head_width,
        }
        if is_gpt2:
            self.settings["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
        else:
            self.settings["attention.layer_norm_rms_epsilon"] = config.rms_norm_eps
        for key, name in self.family.keys.items():
            if (value := getattr(config, name, None)) is not None:
                self.settings[key] = float(value) if "scale" in key or "cap" in key else value

    def _add_rope(self) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        config = self.config
        rope = config.rope_parameters
        if "sliding_attention" in rope:
            self.settings["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
            rope = rope["full_attention"]
        kind = rope["rope_type"]
        width = int(self.head_width * rope.get("partial_rotary_factor", 1))
        self.settings |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": width}
        original = rope.get("original_max_position_embeddings")
        is_plain_yarn = not any(rope.get(name) for name in ("attention_factor", "mscale", "beta_fast", "beta_slow"))
        if kind == "linear" or (kind == "yarn" and is_plain_yarn):
            self.settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        elif kind == "llama3" and self.family.architecture == "llama":
            unscaled = float(rope["rope_theta"]) ** (-np.arange(0, width, 2) / width)
            self.extra_tensors["rope_freqs.weight"] = unscaled / ROPE_INIT_FUNCTIONS[kind](config, "cpu")[0].numpy()
        elif kind == "longrope" and config.model_type == "phi3":
            self.extra_tensors |= {f"rope_factors_{x}.weight": np.array(rope[f"{x}_factor"]) for x in ("long", "short")}
            self.settings["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config, "cpu")[1])
        elif kind not in ("default", "dynamic"):  # the second differs only past the context
            raise Unsupported(f"its rotary embedding is scaled by {quote(rope, 200)}, which isn't converted here")
        if kind in ("yarn", "longrope"):
            self.settings["rope.scaling.original_context_length"] = original
