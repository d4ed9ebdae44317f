"""Turns a tokenizer into llama.cpp's, which has a fixed choice of ways to split a text into words."""

import json
import re
from typing import Any

from gguf import TokenType

from truetune.errors import quote
from truetune.export.gguf.architectures import Unsupported

# llama.cpp's names for those ways, each with how it splits this text. A tokenizer is known by doing the same.
PROBE = "I'M McCoy's  12345e\u0301x!/\n\n/ (a"
SPLITS = {
    "gpt-2": "I|'|M| McCoy|'s| | 12345|e|\u0301|x|!/|\n|\n|/| (|a",
    "smollm": "I|'|M| McCoy|'s|  |1|2|3|4|5|e|\u0301|x|!/|\n|\n|/| (|a",
    "llama-bpe": "I|'M| McCoy|'s| | |123|45|e|\u0301x|!/\n\n|/| (|a",
    "qwen2": "I|'M| McCoy|'s| | |1|2|3|4|5|e|\u0301x|!/\n\n|/| (|a",
    "tekken": "I|'M| Mc|Coy|'s| | |1|2|3|4|5|e\u0301x|!/\n\n/| (|a",
    "gpt-4o": "I'M| Mc|Coy's| | |123|45|e\u0301x|!/\n\n/| (|a",
}
UNMERGED = -1e9  # the score of a piece that no merge makes


def vocabulary(
    tokenizer: Any, rows: int, stops: list[int], adds_bos: bool, shown: list[str], opening: str | None
) -> dict[str, Any]:
    """Returns the file's `tokenizer.ggml.` keys, for a model with so many rows of embeddings.

    `shown` are special tokens that an answer should show, and `opening` is a chat's first prompt, if it is for chats.
    """
    backend = tokenizer.backend_tokenizer
    spec = json.loads(backend.to_str())
    model = spec["model"]
    if model["type"] != "BPE":
        raise Unsupported(f"its tokenizer is a {quote(model['type'])} model, and only BPE is converted here")
    if unknown := set(re.findall(r'"type": "(\w+)"', json.dumps(spec["normalizer"]))) - {
        "Sequence",
        "NFC",
        "Prepend",
        "Replace",
    }:
        raise Unsupported(f"its tokenizer changes the text with {min(unknown)}, which llama.cpp doesn't")
    tokens, types = [f"[PAD{row}]" for row in range(rows)], [TokenType.UNUSED] * rows
    for token, row in (each for each in model["vocab"].items() if each[1] < rows):
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[row] = token
        types[row] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in (each for each in spec["added_tokens"] if each["id"] < rows):
        is_control = (added["special"] and added["content"] not in shown) or added["id"] in stops
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": list(map(int, types)), "add_bos_token": adds_bos}
    if model.get("byte_fallback"):  # SentencePiece, which joins the pieces that score best first
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        scores = [-float(ranks[token]) if token in ranks else UNMERGED for token in tokens]
        # llama.cpp adds a space both at the start and after a special token, or at neither. A chat has only the second.
        before = next((x["content"] for x in spec["added_tokens"] if (opening or "").startswith(x["content"])), "")
        first = backend.encode(f"{before}a", add_special_tokens=False).tokens[1 if before else 0]
        keys |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": first.startswith("▁")}
        keys["tokens"] = [
            x.replace("▁", " ") if kind == TokenType.USER_DEFINED else x for x, kind in zip(tokens, types, strict=True)
        ]
    else:
        keys |= {"model": "gpt2", "pre": _split_name(backend, model), "merges": list(map(" ".join, merges))}
    ids = dict(zip(("eos", "eot", "eom"), stops, strict=False))
    ids |= {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    keys |= {f"{name}_token_id": row for name, row in ids.items() if row is not None and row < rows}
    keys |= {"eos_token_ids": stops, "add_eos_token": False}  # Ollama reads the first
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _split_name(backend: Any, model: dict[str, Any]) -> str:
    """Returns llama.cpp's name for the way that this tokenizer splits a text into words."""
    pieces = backend.pre_tokenizer.pre_tokenize_str(PROBE) if backend.pre_tokenizer and backend.decoder else []
    split = "|".join(backend.decoder.decode([piece]) for piece, _ in pieces)
    name = next((name for name, known in SPLITS.items() if known == split), None)
    if name is None:
        raise Unsupported("its tokenizer splits a text into words in a way that isn't known here")
    # llama.cpp ties one setting to the name: whether a word that is a token is taken whole.
    return "dbrx" if name == "llama-bpe" and not model.get("ignore_merges") else name
