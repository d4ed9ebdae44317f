"""The other trainers' settings that change neither the loss nor the tokens. Any that isn't here is taken or refused."""

import re
from typing import Any

from truetune.job.other_names import is_needless

# Settings of speed, memory and logging, besides those that other_names.py has hints for.
_ANY_VALUE = re.compile(
    r"(swanlab|otel|comet|trackio|mlflow_run|vllm|ray|kt_cpu|flex_attn|torch_compile|expert_parallel)_\w+|vllm|"
    r"use_(swanlab|otel_metrics|comet|ray|vllm|unsloth(_gc)?|reentrant_gc|scattermoe|sonicmoe|(dsv4|glm_dsa)_kernels)|"
    r"flash_(attn\w*|optimum)|fused_attn_kernel|gemma4_hybrid_attn_impl|experts_implementation|tiled_mlp|"
    r"enable_liger_kernel|disable_gradient_checkpointing|activation_offloading|device_map|low_cpu_mem_usage|ddp|"
    r"experimental_skip_move_to_device|dp_(shard|replicate)_size|base_model_ignore_patterns|cache_dir|use_cpu|"
    r"streaming_multipack_buffer_size|sample_packing_\w+|max_packed_sequence_len|tokenizer_use_fast|pad_token|"
    r"double_quantization|use_bnb_nested_quant|bnb_4bit_quant_storage|precompute_ref_\w+|ds3_gather_for_generation|"
    r"log_(level|completions|unique_prompts)|num_completions_to_print|disable_tqdm|eval_on_start|"
    r"eval_accumulation_steps|torch_empty_cache_steps|(torch_)?dtype|(dataset_)?streaming|eot_tokens|lora_fan_in_fan_out"
)
# Settings that ask for something outside the training, which the report says isn't done.
ELSEWHERE = (
    r"hub_\w+|push_to_hub|\w+_hub_token|hf_use_auth_token|(auto_)?resume_from_checkpoints?|(evals|saves)_per_epoch|"
    r"do_causal_lm_eval|eval_causal_lm_metrics|compute_accuracy|env"
)
# Settings that would change the loss or the tokens, with the value at which each does what Truetune does.
_NEUTRAL_AT = {
    "false": "load_in_8bit load_in_4bit train_on_inputs train_on_prompt mask_history gptq "
    "push_to_hub resume_from_checkpoint dataloader_drop_last neftune_noise_alpha label_smoothing "
    "label_smoothing_factor dpo_label_smoothing "
    "use_weighting sync_ref_model seq_kd mask_truncated_completions top_k entropy_coef fp8 "
    "dataset_exact_deduplication tokenizer_use_mistral_common skip_prepare_dataset lr_quadratic_warmup resize_vocab "
    "reward_model do_predict predict_with_generate shuffle_dataset",
    "true": "shuffle_merged_datasets pretrain_multipack_attn shuffle_dataset disable_dropout",
    "1": "top_p repetition_penalty num_iterations top_entropy_quantile",
    "1e-8": "adam_epsilon",
    "nf4": "bnb_4bit_quant_type quantization_type",
    "CAUSAL_LM": "lora_task_type",
    "reverse_kl": "f_divergence_type",
    "group": "scale_rewards",
    "token": "importance_sampling_level",
    "keep_start": "truncation_mode",
    "bfd": "packing_strategy",
    "concat": "mix_strategy",
}
_SWITCHES = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0", "none": "0"}


def is_without_effect(name: str, value: Any) -> bool:
    if neutral := [each for each, names in _NEUTRAL_AT.items() if name in names.split()]:
        return any(is_neutral(value, each) for each in neutral)
    return is_needless(name) or _ANY_VALUE.fullmatch(name) is not None


def is_neutral(value: Any, neutral: str) -> bool:
    """Returns whether a value is the neutral one, however its number or its switch is spelled."""
    given, wanted = (_SWITCHES.get(str(each).lower(), str(each)) for each in (value, neutral))
    try:
        return float(given) == float(wanted)
    except ValueError:
        return given == wanted
