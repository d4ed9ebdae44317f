"""The settings that are TRL's own, and its trainers' defaults. Axolotl's preference tuning and GRPO are TRL's too."""

import re
from collections.abc import Callable
from typing import Any

from truetune.errors import InputError, quote
from truetune.job.converting import training
from truetune.job.converting.draft import (
    UNCONVERTED,
    WITHOUT_CONTEXT,
    Draft,
    Import,
    as_section,
    as_text,
    is_on,
    refuse_the_rest,
    source_flags,
    sources_of,
)
from truetune.job.converting.settings import is_neutral

# Returns the columns of data on this machine, and none for any other.
ColumnsOf = Callable[[list[str]], set[str]]

# A config doesn't name its trainer, since the command does. These keys give it away; the first that fits counts.
KEYS = {
    "kto": "desirable_weight undesirable_weight",
    "reward": "center_rewards_coefficient",
    "gkd": "lmbda seq_kd",
    "distillation": "teacher_model_name_or_path",
    "grpo": "reward_funcs reward_model_name_or_path num_generations",
    "cpo": "cpo_alpha simpo_gamma",
    "sft": "packing dataset_text_field assistant_only_loss completion_only_loss",
    "dpo": "beta loss_weights label_smoothing precompute_ref_log_probs",
}
LOSSES = {"simpo": "cpo", "sigmoid": "dpo", "ipo": "dpo", "nll": "sft", "chunked_nll": "sft"}
RATES = {"sft": 2e-5, "gkd": 2e-5, "dpo": 1e-6, "cpo": 1e-6, "grpo": 1e-6, "distillation": 1e-6}
# Trainers that take the keys of another, so that only the file's name tells them apart.
LOOK_ALIKE = {
    "grpo": ["rloo", "ppo", "xpo", "nash", "online"],
    "dpo": ["kto", "orpo", "bco", "cpo"],
    "distillation": ["gkd"],
}
ONLY_Q_AND_V = r"llama|mistral|qwen[23]|gemma2?|gemma3_text"  # model types for which PEFT adapts q_proj and v_proj
NAMED_SO = r"llama-?[23]|mistral-7b|qwen[23](\.5)?-[\d.]+b(?!-a\d)|gemma-2|smollm2"
GRPO_KEYS = {"kl": "beta", "clip": "epsilon", "clip_high": "epsilon_high", "reward_weights": "reward_weights"}
GRPO_KEYS |= {"ratio": "importance_sampling_level", "skip_cut_off": "mask_truncated_completions"}


def convert(draft: Draft, columns_of: ColumnsOf) -> set[str]:
    """Takes the settings that need more than another name. Returns the sections that the job has."""
    data = _data_sets(draft)
    columns = columns_of(data[0][0]) if data else set()
    method = _method(draft, columns)
    draft.ours |= training.TRANSFORMERS_DEFAULTS | {"train.learning_rate": RATES[method], "data.max_seq_len": 1024}
    draft.note(f"It was read as a config of TRL's {method} trainer. For another, put that one's name in the file's.")
    draft.note(training.NO_TRUNCATION)
    sections = {"lora"} if is_on(draft.take("use_peft")) else set()
    if sections:
        _lora(draft)
    if is_on(draft.take("load_in_4bit")):
        draft.ours["model.quantize"] = "nf4"
    if method == "sft":
        flags = _sft(draft, columns)
    elif method in ("dpo", "cpo"):
        sections.add("preference")
        preference(draft, _preference_loss(draft, method), "lora" in sections)
        flags = []
    elif method == "grpo":
        sections.add("grpo")
        grpo(draft)
        flags = ["--prompt=prompt"]
    else:
        sections.add("distill")
        flags = _distill(draft, method, "lora" in sections)
    flags += WITHOUT_CONTEXT
    draft.imports += [
        Import([*flags, *each.arguments, "--", *sources], each.is_for_validation) for sources, each in data
    ]
    return sections


def preference(draft: Draft, loss: str, has_lora: bool) -> None:
    draft.ours |= {"preference.loss": loss, "preference.beta": 0.1}
    if "beta" in draft.theirs:
        draft.take("rl_beta")  # which Axolotl's trl.beta beats
        draft.carry("preference.beta", draft.take("beta"), "beta")
    if loss == "simpo":  # TRL has it in the CPO trainer, which adds the chosen answers' cross-entropy
        draft.carry("preference.sft_weight", draft.take("cpo_alpha", "1"), "cpo_alpha")
    if is_on(draft.take("disable_dropout", "true")):
        training.turn_dropout_off(draft, has_lora)


def grpo(draft: Draft) -> None:
    functions = draft.take("reward_funcs")
    if not (isinstance(functions, list) and functions):
        raise InputError("reward_funcs names no function. GRPO needs one.")
    modules = [as_text("reward_funcs", each).rpartition(".") for each in functions]
    for number, (module, _, name) in enumerate(modules):
        if not module:
            advice = "It names no module. Name a function of yours, as module.function."
            draft.refuse(f"reward_funcs.{number}", name, advice)
    draft.ours["grpo.rewards"] = [f"{module.replace('.', '/') or 'trl'}.py:{name}" for module, _, name in modules]
    draft.note("A reward gets only the columns that the import keeps. Add --keep to the script for each that it reads.")
    draft.ours["grpo.max_new_tokens"] = 512
    draft.carry("grpo.temperature", draft.take("temperature", "1"), "temperature")
    for ours, theirs in GRPO_KEYS.items():
        if (value := draft.take(theirs)) is not None:
            draft.carry(f"grpo.{ours}", value, theirs)
    if (scaling := draft.take("scale_rewards")) is not None:
        kinds = {"group": "scaled", "true": "scaled", "none": "centred", "false": "centred"}
        if str(scaling).lower() in kinds:
            draft.ours["grpo.advantage"] = kinds[str(scaling).lower()]
        else:
            draft.refuse("scale_rewards", scaling, "Rewards are scaled within a group, or not at all.")
    draft.require("loss_type", "dapo", "dapo", "The loss is divided by the step's sampled tokens.")
    if "lora.r" in draft.ours or "lora_r" in draft.theirs:
        draft.require("lora_dropout", str(draft.ours.pop("lora.dropout", 0)), "0", "GRPO has no dropout here.")


def _method(draft: Draft, columns: set[str]) -> str:
    """Returns the trainer's name, by the config's keys, or else by the file's name or the data's columns."""
    words = re.findall("[a-z]+", draft.name.lower())
    by_keys = next((method for method, keys in KEYS.items() if draft.theirs.keys() & set(keys.split())), None)
    by_loss = LOSSES.get(str(_losses(draft)[0]))
    method = by_loss if by_keys in (None, "dpo") and by_loss else by_keys
    if method is None:
        named = [word for word in words if word in KEYS or any(word in each for each in LOOK_ALIKE.values())]
        method = next((word for word in named if word != "sft"), "sft" if named else None)
    elif method not in words:
        method = next((word for word in words if word in LOOK_ALIKE.get(method, [])), method)
    if method is None and columns & {"chosen", "label"}:
        raise InputError("nothing in it says which of TRL's trainers it is for. Put that in its name, as in dpo.yaml.")
    if method is not None and method not in RATES:
        raise InputError(
            f"its trainer, {quote(method)} by its keys or its name, isn't one that is converted. Those are "
            f"{', '.join(RATES)}. {UNCONVERTED}"
        )
    return method or "sft"


def _losses(draft: Draft) -> list[Any]:
    given = draft.theirs.get("loss_type")
    return given if isinstance(given, list) and given else [given]


def _preference_loss(draft: Draft, method: str) -> str:
    if method == "cpo":
        draft.require("loss_type", "sigmoid", "simpo", "Of the CPO trainer's losses, Truetune has only that one.")
        return "simpo"
    (first, *others), weights = _losses(draft), draft.take("loss_weights")
    weights = weights if isinstance(weights, list) else ["1"] * (1 + len(others))
    given = draft.take("loss_type")
    if first not in (None, "sigmoid", "ipo") or others not in ([], ["sft"]):
        draft.refuse("loss_type", given, "Truetune has sigmoid and ipo, each alone or followed by sft.")
    elif len(weights) != 1 + len(others) or not is_neutral(weights[0], "1"):
        draft.refuse("loss_weights", weights, "Give one for each loss, and make the first 1.")
    elif others:
        draft.carry("preference.sft_weight", weights[1], "loss_weights")
    return "ipo" if first == "ipo" else "dpo"


def _lora(draft: Draft) -> None:
    draft.ours |= {"lora.r": 16, "lora.alpha": 32, "lora.dropout": 0.05}
    if draft.theirs.get("lora_target_modules") == ["all-linear"]:
        draft.theirs["lora_target_modules"] = "all-linear"
    if "lora_target_modules" in draft.theirs:
        return
    model = draft.theirs.get("model_name_or_path")
    kind = training.saved_config(model, "config.json").get("model_type")
    if re.fullmatch(ONLY_Q_AND_V, str(kind)) if kind else re.search(NAMED_SO, str(model).lower()):
        draft.ours["lora.target_modules"] = ["q_proj", "v_proj"]
    else:
        draft.refused["lora_target_modules, left out"] = "PEFT chooses them by the model's type. Name them."


def _sft(draft: Draft, columns: set[str]) -> list[str]:
    """Returns the flags that name the columns, so that the import fails on rows that TRL would learn otherwise."""
    draft.take_if("loss_type", "nll", "chunked_nll")
    text, completions = draft.take("dataset_text_field"), draft.theirs.get("completion_only_loss")
    if columns >= {"prompt", "completion"} or is_on(completions):
        draft.require("completion_only_loss", "true", "true", "Prompts aren't learned here.")
        draft.take_if("assistant_only_loss", "false", "False")
        return ["--prompt=prompt", "--target=completion"]
    draft.take("completion_only_loss")
    chats = sorted(columns & {"messages", "conversations"})
    if chats or is_on(draft.theirs.get("assistant_only_loss")):
        reason = "TRL learns every turn of a conversation, and Truetune only the assistant's."
        draft.require("assistant_only_loss", "false", "true", reason)
        return [f"--messages={chats[-1] if chats else 'messages'}"]
    draft.take("assistant_only_loss")
    draft.differences.remove(training.NO_TRUNCATION)
    draft.note(training.WINDOWS)
    if not (text or columns):
        draft.note(
            "The rows were taken for texts. If the script finds no `text`, convert again with completion_only_loss: "
            "true for prompts and completions, or assistant_only_loss: true for conversations."
        )
    return [f"--text={as_text('dataset_text_field', text or 'text')}"]


def _distill(draft: Draft, method: str, has_lora: bool) -> list[str]:
    """Takes the settings of either distillation trainer, and returns the import's flags."""
    is_gkd = method == "gkd"
    is_on_policy = not (is_gkd and is_neutral(draft.theirs.get("lmbda"), "0"))
    if is_gkd:
        reason = "The student writes all of the answers (1) or none (0)."
        draft.require("lmbda", "0.5", "1" if is_on_policy else "0", reason)
    reason = "The loss is the reverse KL on the student's own answers, and the forward KL on others."
    draft.require("beta", "0.5" if is_gkd else "1", "1" if is_on_policy else "0", reason)
    draft.require("temperature", "0.9" if is_gkd else "1", "1", "Answers are sampled, and scored, at 1.")
    if "teacher_model_revision" in draft.theirs:
        draft.carry("distill.teacher.revision", draft.take("teacher_model_revision"), "teacher_model_revision")
    key, default = ("max_new_tokens", "128") if is_gkd else ("max_completion_length", "512")
    length = draft.take(key, default)
    if is_on(draft.take("disable_dropout", is_gkd)):
        training.turn_dropout_off(draft, has_lora)
    elif has_lora and is_on_policy:
        draft.require(
            "lora_dropout", str(draft.ours.pop("lora.dropout")), "0", "There is none on the student's answers."
        )
    if is_on_policy:
        draft.ours["distill.on_policy"] = True
        draft.carry("distill.max_new_tokens", length, key)
    else:
        draft.ours |= {"distill.alpha": 1, "distill.temperature": 1}
        draft.note("Every assistant's turn is learned, where TRL's GKD takes only the last.")
    return ["--messages=messages"] if is_gkd else ["--prompt=prompt"]


def _data_sets(draft: Draft) -> list[tuple[list[str], Import]]:
    """Returns the sources of each import, and its flags that don't depend on the trainer."""
    name, subset = draft.take("dataset_name"), draft.take("dataset_config")
    if subsets := draft.take("dataset_configs"):
        draft.refuse("dataset_configs", subsets, "Name one subset, as dataset_config.")
    train, test = draft.take("dataset_train_split", "train"), draft.take("dataset_test_split", "test")
    if draft.theirs.get("eval_strategy", "no") == "no":
        test = None
    if entries := draft.take("datasets"):  # which beats dataset_name
        draft.val_size = "test_split_size", draft.number("test_split_size", 0)
        listed = [
            (f"datasets.{n}", each, False) for n, each in enumerate(entries if isinstance(entries, list) else [entries])
        ]
    else:
        splits = [(split, is_val) for split, is_val in ((train, False), (test, True)) if name and split]
        listed = [("dataset_name", {"path": name, "name": subset, "split": split}, is_val) for split, is_val in splits]
    found = []
    for where, entry, is_for_validation in listed:
        entry = as_section(where, entry)
        sources, flags = sources_of(where, entry), source_flags(entry, {"name": "--subset", "split": "--split"})
        refuse_the_rest(draft, where, entry)
        found.append((sources, Import(flags, is_for_validation)))
    return found
