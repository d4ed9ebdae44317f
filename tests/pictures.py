"""Tiny models that see, each with its family's real processor; and rows with pictures."""

import hashlib
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests import families, tiny
from truetune.data.images.processor import _pixtral_processor

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
SMOL = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
SMOL |= {"end_of_utterance_token": "<end_of_utterance>"}
QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
GEMMA = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
PIXTRAL = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
SQUARE = {"size": {"height": 8, "width": 8}}
IN_TILES = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}, "do_image_splitting": True}
IN_PATCHES = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 64, "max_pixels": 1024}
BETWEEN = "<|vision_start|><|image_pad|><|vision_end|>"
# The special tokens, what the template writes for an image, the processor's and the image processor's classes, and
# the settings of those two.
SEEING = {
    "smolvlm": (SMOL, "<image>", "SmolVLM", "SmolVLM", {"image_seq_len": 1}, IN_TILES),
    "llava": (
        {"image_token": "<image>"},
        "<image>\n",
        "Llava",
        "CLIP",
        {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        {"size": {"shortest_edge": 8}, "crop_size": SQUARE["size"]},
    ),
    "qwen2_5_vl": (QWEN, BETWEEN, "Qwen2_5_VL", "Qwen2VL", {}, IN_PATCHES),
    "qwen3_vl": (QWEN, BETWEEN, "Qwen3VL", "Qwen2VL", {}, IN_PATCHES),
    "qwen3_5": (QWEN, BETWEEN, "Qwen3VL", "Qwen2VL", {}, IN_PATCHES),
    "gemma3": (GEMMA, "<start_of_image>", "Gemma3", "Gemma3", {"image_seq_length": 4}, SQUARE),
    "mistral3": (
        PIXTRAL,
        "[IMG]",
        "Pixtral",
        "Pixtral",
        {"patch_size": 4, "spatial_merge_size": 2},
        {"size": {"longest_edge": 24}, "patch_size": {"height": 4, "width": 4}},
    ),
}
TEXT_SETTINGS = {"gemma3": {"sliding_window": 3}}  # shorter than an image


def save_model(folder, family, **settings):
    special, written, kind, image_kind, own, of_images = SEEING[family]
    backend = tiny.tokenizer().backend_tokenizer
    backend.add_special_tokens([*special.values(), *TILES])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=tiny.EOS, pad_token=tiny.EOS, extra_special_tokens=special
    )
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", written)
    config = families.config_of(family, vocab_size=len(tokenizer), **TEXT_SETTINGS.get(family, {}) | settings)
    for name in ("image", "video", "vision_start", "vision_end", "boi", "eoi"):
        if token := special.get(f"{name}_token"):
            setattr(config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(token))
    if family == "qwen2_5_vl":
        config.vision_config.window_size = 16  # so that the tower reorders its patches
    if family == "llava":
        config.vision_feature_layer = -1
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    of_images = of_images | {"image_processor_type": f"{image_kind}ImageProcessor"}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(of_images))
    Path(folder, "processor_config.json").write_text(json.dumps(own | {"processor_class": f"{kind}Processor"}))
    return folder


def own_processor(folder, family):
    """transformers' processor, put together by hand, since its part for videos needs torchvision."""
    _, _, kind, image_kind, own, _ = SEEING[family]
    kind = _pixtral_processor() if kind == "Pixtral" else getattr(transformers, f"{kind}Processor")
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": transformers.AutoTokenizer.from_pretrained(folder)}
    parts["image_processor"] = getattr(transformers, f"{image_kind}ImageProcessorPil").from_pretrained(folder)
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})(**parts, **own)


def png(seed, size=(24, 16)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def picture(number):
    """Writes a picture into this directory, and returns its part. Those with odd numbers are upright."""
    (path := Path("pictures", f"{number}.png")).parent.mkdir(exist_ok=True)
    path.write_bytes(content := png(number, (16, 32) if number % 2 else (24, 16)))
    return {"type": "image", "path": str(path), "sha256": hashlib.sha256(content).hexdigest()}


def asked(text, *numbers):
    return {"role": "user", "content": [*map(picture, numbers), {"type": "text", "text": text}]}


def rows(count, prefix="t", first=0):
    """Four rows have the same picture, after one long opening. Some have a second, a second turn, or none."""
    made = []
    for n, pair in enumerate(tiny.rows(count, prefix)):
        number, answer = first + n // 4 * 2, {"role": "assistant", "content": pair["target"].strip()}
        question = asked(pair["prompt"], *[[number], [number, number + 1], [number], [number + 1]][n % 4])
        question["content"].insert(0, {"type": "text", "text": "the red dog likes a blue cat and then runs "})
        messages = [{"role": "user", "content": pair["prompt"]} if n == 6 else question, answer]
        made.append(tiny.chat_row(pair["id"], *messages, *([asked("and", number + 1), answer] if n == 2 else [])))
    return made


def own_inputs(processor, messages, prompting=False):
    """What transformers' own processor gives for a manifest's messages."""
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    images = [Image.open(part["path"]).convert("RGB") for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompting)
    return processor(text=[text], images=[images] if images else None, return_tensors="pt", add_special_tokens=False)


def own_loss(model, processor, rows):
    """The mean loss over the assistant's tokens, by the model's own forward pass on one row at a time."""
    losses = []
    for row in rows:
        messages = row["messages"]
        inputs = own_inputs(processor, messages)
        logprobs, tokens = model(**inputs).logits[0].log_softmax(-1), inputs["input_ids"][0]
        for turn in range(1, len(messages), 2):
            start = own_inputs(processor, messages[:turn], True)["input_ids"].shape[1]
            end = own_inputs(processor, messages[: turn + 1])["input_ids"].shape[1]
            losses.append(-logprobs[start - 1 : end - 1].gather(1, tokens[start:end, None]))
    return torch.cat(losses).mean()
