"""Loads a model's tokenizer with transformers, and gives it the job's chat template."""

from contextlib import suppress
from typing import Any

from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ChatTemplate
from truetune.job.model_files import ModelFiles


def load_tokenizer(base: ModelFiles) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
    tokenizer.chat_template = base.chat_template or tokenizer.chat_template
    return tokenizer


def stop_ids(tokenizer: Any) -> list[int]:
    """Returns the ids of the tokens that training teaches a model to stop on: EOS, and the end of a chat turn."""
    ends = [tokenizer.eos_token_id]
    with suppress(RowError):  # such a template has trained nothing
        if template := ChatTemplate.of(tokenizer):
            ends += tokenizer.convert_tokens_to_ids(list(template.turn_ends))
    return [end for end in dict.fromkeys(ends) if end is not None]
