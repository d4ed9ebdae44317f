"""Real tiny things: a tokenizer, two-layer models, manifests and job files."""

import hashlib
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

EOS = "<|end|>"
VOCABULARY = 320
LABELS = ["blue", "cat", "red_hill"]
WORDS = [
    "the",
    "a",
    "red",
    "blue",
    "cat",
    "dog",
    "sees",
    "likes",
    "runs",
    "sleeps",
    "over",
    "under",
    "near",
    "river",
    "hill",
    "house",
    "and",
    "then",
]

SIZE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZE | {"num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": GROUPED
    | {
        "sliding_window": 5,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 4,
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mistral": GROUPED | {"sliding_window": 16},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma3_text": GROUPED | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": SIZE,
    "phi3": SIZE,
    "granite": GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.2},
    "cohere": SIZE | {"logit_scale": 0.25},
    "olmo2": SIZE,
    "gpt_neox": SIZE,
    "mixtral": GROUPED | {"num_local_experts": 4},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4},
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
}


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS)


def save_model(folder, family="llama", spread=0.2, dtype=torch.float32, **settings):
    """Weights ten times the usual size, so that attention is sharp and a leak between examples shows."""
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(
        family, **special, **FAMILIES.get(family, GROUPED) | {"vocab_size": VOCABULARY} | settings
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * spread)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_with_vision_tower(folder):
    """A Gemma 3 of several parts, whose vision tower no text reaches."""
    text = FAMILIES["gemma3_text"] | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    vision = SIZE | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def row(name, prompt="the cat", target=" sees a dog", **more):
    return {"schema_version": "barun-sft-example-v1", "id": name, "prompt": prompt, "target": target, **more}


def text_row(name, text):
    return {"schema_version": "truetune-text-v1", "id": name, "text": text}


def chat_row(name, *messages):
    return {"schema_version": "truetune-chat-v1", "id": name, "messages": list(messages)}


def rows(count, prefix="t"):
    """Rows of uneven lengths. The prefix makes ids and prompts differ between manifests."""
    draw = random.Random(prefix)

    def words(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))

    return [row(f"{prefix}{n}", f"{prefix}{n} {words(10)}:", " " + words(12)) for n in range(count)]


def alike_rows(count):
    """Two in three open with one of two long prefixes."""
    openings = ["", "the red dog likes a blue cat " * 3, "a cat sleeps near the river " * 3]
    return [each | {"prompt": openings[n % 3] + each["prompt"]} for n, each in enumerate(rows(count))]


def write_manifest(path, content):
    """Writes rows, or bytes as they are, and returns the pin."""
    if not isinstance(content, bytes):
        content = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in content).encode()
    path.write_bytes(content)
    return {"path": str(path), "sha256": hashlib.sha256(content).hexdigest()}


def write_job(folder, model, train_rows, val_rows=None, **sections):
    data = {"train": write_manifest(folder / "train.jsonl", train_rows)}
    if val_rows is not None:
        data["val"] = write_manifest(folder / "val.jsonl", val_rows)
    job = {"name": "tiny", "model": {"name": str(model)}, **sections, "data": data | sections.get("data", {})}
    job["train"] = {"epochs": 1} | job.get("train", {})  # on so few rows, the default is more
    (folder / "job.yaml").write_text(json.dumps(job, indent=2))
    return folder / "job.yaml"


def preference_rows(count, prefix="t"):
    """The chosen answer opens as the rejected one does in every other row."""
    pairs = zip(rows(count, prefix), rows(count, f"{prefix}-"), strict=True)
    return [
        {"schema_version": "truetune-preference-v1", "id": one["id"], "prompt": one["prompt"]}
        | {"chosen": " the cat" * (n % 2) + one["target"] + ".", "rejected": " the cat" * (n % 2) + other["target"]}
        for n, (one, other) in enumerate(pairs)
    ]


def labelled_rows(count, prefix="t"):
    return [each | {"target": f" {LABELS[n % 3]}"} for n, each in enumerate(rows(count, prefix))]


def prompt_rows(count, prefix="t"):
    return [
        {"schema_version": "truetune-prompt-v1", "id": each["id"], "prompt": each["prompt"], "metadata": {"n": n}}
        for n, each in enumerate(rows(count, prefix))
    ]


def write_reward(folder):
    """Returns a reward that varies within a group, but for every third of `prompt_rows`."""
    source = "def varied(prompt, answer, reference, metadata):\n"
    source += "    return sum(answer.encode()) % 5 * bool(metadata.get('n', 1) % 3)\n"
    (folder / "reward.py").write_text(source)
    return f"{folder}/reward.py:varied"


def feedback_rows(count, prefix="t"):
    """Every third answer is bad."""
    return [
        {"schema_version": "truetune-feedback-v1", "id": each["id"], "prompt": each["prompt"]}
        | {"answer": each["target"], "good": n % 3 > 0}
        for n, each in enumerate(rows(count, prefix))
    ]
