"""Tiny models of many families, each in its checkpoint's own class, from the family's default config."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny

# Each value replaces the default wherever a config has its key.
SMALL = tiny.GROUPED | {"vocab_size": tiny.VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
SMALL |= {"attention_dropout": 0.0, "residual_dropout": 0.0}
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4)
SMALL |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 24)
SMALL |= {"moe_shared_expert_intermediate_size": 24, "intermediate_size_mlp": 48, "num_experts_per_tok": 2}
SMALL |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 16}
SMALL |= dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8)
SMALL |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "ssm_state_size"], 8)
SMALL |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_chunk_size": 16, "chunk_size": 16}
SMALL |= dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_d_head", "mamba_head_dim"], 8)
SMALL |= {"mamba_d_ssm": 64, "n_groups": 1, "mamba_dt_rank": 4}
SMALL |= {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
TOWER = tiny.SIZE | {"num_hidden_layers": 1, "depth": 1, "num_heads": 4, "image_size": 8, "patch_size": 4}
TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 4, "num_key_value_heads": 4, "head_dim": 8}
TOWER |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim", "embed_dim"], 32)
TOWER |= {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [0], "position_embedding_size": 4}

HYBRID, WINDOW = {"layer_types": ["linear_attention", "full_attention"]}, {"sliding_window": 16}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 4}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
GEMMA4 = ALTERNATING | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 16}
GEMMA4 |= {"layer_types": ALTERNATING["layer_types"] * 2, "pad_token_id": 1}
DENSE = ["apertus", "arcee", "ernie4_5", "exaone4", "gemma", "glm4", "ministral3", "olmo3", "seed_oss", "smollm3"]
DENSE += ["stablelm", "starcoder2"]
TEXT = tiny.FAMILIES | {name: {} for name in DENSE}
TEXT |= {name: {} for name in ["qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe", "granitemoe", "minimax_m2"]}
TEXT |= {"cohere2": ALTERNATING, "deepseek_v3": LATENT, "gemma4_text": GEMMA4, "falcon_h1": {"lm_head_multiplier": 0.5}}
TEXT |= {"qwen3_next": HYBRID, "qwen3_5_text": HYBRID, "granitemoehybrid": HYBRID}
TEXT |= {"nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}}
TEXT |= {"jamba": {"attn_layer_period": 2, "attn_layer_offset": 1}}
# With a vision tower; the settings are the text model's.
WRAPPED = {"gemma3": ALTERNATING, "gemma4": GEMMA4, "qwen3_5": HYBRID, "qwen3_5_moe": HYBRID}
WRAPPED |= {name: {} for name in ["llama4", "mistral3", "llava", "idefics3", "smolvlm"]}
WRAPPED |= dict.fromkeys(["qwen2_5_vl", "qwen3_vl"], SECTIONS)
FAMILIES = TEXT | WRAPPED
UNLOADED = {"qwen3_5": "mtp.fc.weight", "qwen3_next": "mtp.fc.weight"}  # released checkpoints have such tensors


def _shrunk(config, small):
    return {key: value for key, value in small.items() if key in config.to_dict() or key == "head_dim"}


def config_of(family, **settings):
    kind, settings = transformers.CONFIG_MAPPING[family], FAMILIES[family] | settings
    if family in TEXT:
        return kind(**_shrunk(kind(), SMALL) | settings)
    text, tower = kind().text_config, kind().vision_config or kind.sub_configs["vision_config"]()
    text, tower = type(text)(**_shrunk(text, SMALL) | settings), type(tower)(**_shrunk(tower, TOWER))
    return kind(text_config=text, vision_config=tower, **{"mm_tokens_per_image": 4} if family == "gemma3" else {})


def auto_class(family):
    return transformers.AutoModelForCausalLM if family in TEXT else transformers.AutoModelForImageTextToText


def save_model(folder, family, **settings):
    torch.manual_seed(0)
    model = auto_class(family).from_config(config_of(family, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    model.save_pretrained(folder)
    if family in UNLOADED:
        tensors = load_file(file := folder / "model.safetensors") | {UNLOADED[family]: torch.randn(3, 5)}
        save_file({name: each.clone() for name, each in tensors.items()}, file, {"format": "pt"})
    tiny.tokenizer().save_pretrained(folder)
    return folder


def load(folder, family):
    """Loads the checkpoint's own class, and requires that the files fit it."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = auto_class(family).from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model
