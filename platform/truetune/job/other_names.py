"""What the settings of TRL, Axolotl and LLaMA-Factory are called here. Hints and `truetune init --from` use it."""

import re

# Our keys, each with the others' names for the same thing.
_ALIASES = {
    "name": "run_name",
    "output": "output_dir",
    "model.name": "base_model model_name_or_path model_name model_id",
    "model.revision": "revision_of_model model_revision",
    "model.trust_remote_code": "trust_remote_code",
    "model.adapter": "lora_model_dir adapter_name_or_path",
    "model.chat_template": "chat_template_path",
    "model.chat_template_kwargs": "chat_template_kwargs",
    "model.new_tokens": "tokens",
    "model.from_scratch": "train_from_scratch reinit_weights",
    "data.max_seq_len": "sequence_len cutoff_len max_length max_seq_length seq_len block_size",
    "lora.r": "lora_r lora_rank rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target_modules lora_target",
    "lora.modules_to_save": "lora_modules_to_save additional_target",
    "lora.use_rslora": "peft_use_rslora use_rslora",
    "lora.use_dora": "peft_use_dora use_dora",
    "distill.teacher.name": "teacher_model teacher_model_name_or_path",
    "preference.beta": "rl_beta dpo_beta pref_beta",
    "preference.gamma": "simpo_gamma",
    "preference.sft_weight": "pref_ftx rpo_alpha",
    "grpo.group_size": "num_generations",
    "grpo.max_new_tokens": "max_completion_length",
    "train.epochs": "num_train_epochs num_epochs",
    "train.max_steps": "max_steps",
    "train.learning_rate": "learning_rate lr",
    "train.lr_scheduler": "lr_scheduler lr_scheduler_type",
    "train.lr_min_factor": "cosine_min_lr_ratio min_lr_rate",
    "train.warmup_steps": "warmup_steps",
    "train.warmup_ratio": "warmup_ratio",
    "train.weight_decay": "weight_decay",
    "train.max_grad_norm": "max_grad_norm gradient_clipping",
    "train.seed": "seed",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.eval_every": "eval_steps",
    "train.checkpoint_every": "save_steps",
    "train.patience": "early_stopping_patience",
    "mlflow.tracking_uri": "mlflow_tracking_uri",
    "mlflow.experiment": "mlflow_experiment_name",
}
SAME = {theirs: ours for ours, names in _ALIASES.items() for theirs in names.split()}

# Settings that have no key of the same meaning: a pattern of their names, and what to do in their place.
_OTHERWISE = {
    "per_device_train_batch_size|micro_batch_size|gradient_accumulation_steps": (
        "Set train.batch_size to the batch per device * gradient_accumulation_steps * the number of GPUs, such as "
        "2 * 4 * 8 = 64. Truetune cuts a step into micro-batches by itself."
    ),
    "adam_beta[12]": "Set train.betas to both, as in [0.9, 0.999].",
    "optim|optimizer|adam_epsilon": "The optimizer is always AdamW in fp32, with an epsilon of 1e-8.",
    "bf16|fp16|pure_bf16|torch_dtype": "Set train.precision, whose default is bf16 on a device that has it.",
    "load_in_[48]bit|quantization_bit": "For QLoRA, set model.quantize to nf4. There is no 8-bit form.",
    "finetuning_type|use_peft|peft_config": "A `lora` section trains an adapter, and without one every weight trains.",
    "lora_target_linear": "That is the default of lora.target_modules, all-linear.",
    "datasets?|dataset_name|dataset_dir|train_dataset|pretraining_dataset|dataset_text_field": (
        "Make a manifest with `truetune data import`, and name it as data.train. `truetune init --from CONFIG` "
        "writes those commands for a config of TRL, Axolotl or LLaMA-Factory."
    ),
    "val_set_size|val_size|eval_dataset|test_datasets": (
        "Split rows off with `truetune data import --val-output FILE --val-fraction F`, and name them as data.val."
    ),
    "max_samples": "Pass --limit to `truetune data import`.",
    "train_on_inputs|train_on_prompt|completion_only_loss|assistant_only_loss": (
        "Only targets and the assistant's turns are learned. To learn every token, import the rows with --text."
    ),
    "template": "The tokenizer's own chat template is used, unless model.chat_template names another.",
    "stage|rl|loss_type|pref_loss": "A section chooses the method, such as preference (with its loss), kto or grpo.",
    "reward_funcs": "List them in grpo.rewards, as file.py:function. An answer's reward is their sum.",
    r"grpo\.(beta|epsilon|num_iterations)": "Here they are grpo.kl, grpo.clip and grpo.updates.",
    r"distill\.beta": "The loss is the forward KL, or with distill.on_policy the reverse one.",
    "lmbda": "distill.on_policy: true is an lmbda of 1, and false is 0.",
    "load_best_model_at_end|metric_for_best_model": "Set train.keep to best, and train.best_by to such as val_loss.",
    r"deepspeed|fsdp\w*": "Set cluster.shard to true, which shards as ZeRO-3 and FSDP do.",
    "num_processes|nproc_per_node|ray_num_workers": "Set cluster.workers.",
    "resume_from_checkpoint|auto_resume_from_checkpoints": "Run the same command again, and it resumes.",
    "evals_per_epoch|saves_per_epoch": "Set train.eval_every or train.checkpoint_every, in steps.",
    "hub_model_id|push_to_hub": "Upload the finished run with `truetune push RUN REPO`.",
}
# Settings that only tune another trainer's speed or its logging.
_NEEDLESS = {
    r"\w*packing|padding_free|pad_to_\w+|group_by_length": "Examples are always packed, and never see each other.",
    r"(flash|sdp|xformers)_att\w+|attn_implementation|(use_)?liger\w*|cut_cross_entropy|lora_\w+_kernel|tf32|"
    r"torch_compile|use_(v1_)?kernels|gradient_checkpointing_kwargs": "Truetune chooses its kernels by itself.",
    r"report_to|wandb_\w+|use_(wandb|mlflow|tensorboard)|logging_\w+|plot_loss|eval_(table|max_new)_\w+|debug": (
        "Every step is logged, to MLflow."
    ),
    r"(eval|evaluation|save)_strategy|save_(total_limit|only_model|safetensors|first_step)|do_(train|eval)": (
        "A run validates after each epoch, and keeps its last three checkpoints and the best."
    ),
    r"(per_device_)?eval_batch_size|dataloader_\w+|preprocessing_\w+|dataset_(prepared_path|num_proc|processes)|"
    r"overwrite_\w+|ddp_\w+|local_rank|remove_unused_columns|model_type|tokenizer_type|strict|loss_watchdog_\w+": (
        "Truetune works that out by itself."
    ),
}


def hint(name: str) -> str | None:
    """Returns what to do about another trainer's setting, if it is a known one."""
    if name in SAME:
        return f"Did you mean {SAME[name]}?"
    needless = _lookup(name, _NEEDLESS)
    return _lookup(name, _OTHERWISE) or (needless and f"Delete it. {needless}")


def is_needless(name: str) -> bool:
    return _lookup(name, _NEEDLESS) is not None


def _lookup(name: str, table: dict[str, str]) -> str | None:
    return next((text for pattern, text in table.items() if re.fullmatch(pattern, name)), None)
