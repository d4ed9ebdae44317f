"""Turns the run.json and summary.json of any earlier release into today's. No other module knows of their shapes."""

import copy
from typing import Any

from truetune.data.rows import CHAT, PAIR, TEXT
from truetune.storage.uris import without_credentials

FORMAT_VERSION = 2  # of run.json, and of the run folder as a whole
Stored = dict[str, Any]

# What a run did before each key existed. A default in the schema may change; these values never do.
BEFORE_THE_KEY: dict[str, Stored] = {
    "model": {"quantize": None, "chat_template_kwargs": None, "new_tokens": [], "dtype": None}
    | {"adapter": None, "chat_template": None, "from_scratch": False, "config": None}
    | {"processor_kwargs": None, "train_vision": "none"},
    "data": {"pair_tokens": "apart", "prompt_template": None, "seen_prompts": "keep"},
    "lora": {"exclude_modules": None, "modules_to_save": None, "experts": False}
    | {"use_rslora": False, "use_dora": False},
    "distill": {"on_policy": False, "max_new_tokens": 256},
    "grpo": {"reward_weights": None, "tools": [], "env": None, "max_turns": 8, "max_reply": 10_000, "kl": 0.0}
    | {"updates": 1, "clip": 0.2, "clip_high": None, "ratio": "token", "advantage": "scaled", "skip_cut_off": False},
    "eval": {"lower_is_better": [], "higher_is_better": []},
    "distill.teacher": {"quantize": None},
    "train": {"betas": [0.9, 0.999], "weight_decay_on": "all", "warmup_ratio": None, "moments": "fp32"}
    | {"decay_steps": None, "keep": "last", "best_by": "val_loss", "patience": None},
}


def upgrade(record: Stored) -> Stored:
    """Returns a run.json in today's format, with each default that the run used written out. It changes `record`."""
    job = record["job"]
    for name, values in BEFORE_THE_KEY.items():
        section = job
        for part in name.split("."):
            section = section.get(part) or {}
        section |= copy.deepcopy(values) | section
    for source in job["model"], (job.get("distill") or {}).get("teacher", {}):
        if source.get("quantize"):
            source.setdefault("quantize_experts", False)
    if job["train"]["precision"] == "bf16-cpu":
        job["train"]["precision"] = record["identity"]["train.precision"] = "bf16"
    return _from_format_1(record) if record["format_version"] == 1 else record


def _from_format_1(record: Stored) -> Stored:
    job, kinds = record["job"], record.get("kinds", [PAIR])
    prompting = {
        "chat": CHAT in kinds,
        "pair_tokens": job["data"]["pair_tokens"] if PAIR in kinds else "whole",
        "plain_text": kinds == [TEXT],
        "replaces_template": bool(job["model"]["chat_template"]),
        "prompt_template": job["data"]["prompt_template"],
        "chat_template_kwargs": job["model"]["chat_template_kwargs"] or {},
        "new_tokens": job["model"]["new_tokens"],
    }
    if job["model"]["chat_template"] in ("chatml", "plain"):  # the record has the hash of the template's text
        record["identity"]["model.chat_template"] = job["model"]["chat_template"]
    if uri := job["mlflow"]["tracking_uri"]:  # those releases left some kinds of secret in it
        job["mlflow"]["tracking_uri"] = without_credentials(uri)
    own = [metric.rpartition(":")[2] for metric in (job.get("eval") or {}).get("metrics", ()) if ":" in metric]
    if (chooses := job["train"]["best_by"].removeprefix("val_")) in own:
        job["eval"][f"{_guessed_direction(chooses)}_is_better"] = [chooses]
    peft_chose = job["lora"] and record.get("rules", 1) == 1  # up to 0.2.0
    return record | {
        "format_version": FORMAT_VERSION,
        "prompting": prompting,
        "kinds": kinds,
        "auto_class": record.get("auto_class", "AutoModelForCausalLM"),
        "peft_targets": job["lora"]["target_modules"] if peft_chose else None,
        "last_device": record.get("last_device") or record["device"] or {},
        "outputs": record["outputs"] or {},
    }


def _guessed_direction(metric: str) -> str:
    """Returns the direction that format 1 took from a metric's name."""
    return "lower" if metric.rpartition("_")[2] in ("loss", "perplexity", "unstopped") else "higher"


def upgrade_summary(summary: Stored) -> Stored:
    """Returns a summary.json with each of today's keys. `diverged` is None where the release didn't look."""
    later = {
        "kept_step": summary["total_steps"],
        "stopped_early": False,
        "reused_steps": 0,
        "suspects": 0,
        "seen_val_rows": 0,
        "shipped_val": None,
        "saved_in_fp32": None,
        "merged_into": None,
        "merged_val_loss": None,
        "unstopped": None,
        "eval": None,
        "loss_change": None,
        "diverged": None,
        "still_improving": False,
    }
    for name, each in (summary.get("eval") or {}).get("metrics", {}).items():
        rows, change = summary["eval"]["rows"], each["change"]
        each.setdefault("better", _guessed_direction(name))
        each["change"] = {
            "rows": rows,
            "prompts": rows,
            "changed": 0 if change["low"] == change["high"] == 0 else rows,
        } | change
    return summary | {key: value for key, value in later.items() if key not in summary}
