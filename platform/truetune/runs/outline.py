"""What can be known of the base model without its weights."""

from dataclasses import dataclass

from truetune.data.tokens import Encoder
from truetune.errors import InputError, first_line
from truetune.job.base_model import BaseModel
from truetune.job.schema import Job, flatten


@dataclass(frozen=True)
class Outline:
    encoder: Encoder
    total_parameters: int
    trainable_parameters: int
    context: int | None  # the positions that the model was made for
    extrapolates: bool  # whether it can be trained past them


def outline_model(job: Job, base: BaseModel) -> Outline:
    # These take seconds to import, and a wrong pin or a finished run shouldn't wait for them.
    from transformers import AutoConfig, AutoTokenizer

    from truetune.engine.model import outline_network

    try:
        config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
    except Exception as error:  # transformers has no error of its own for a file that it can't use
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.name: {base.name} runs code of its own. Read it, then set model.trust_remote_code to true."
            ) from None
        raise InputError(
            f"model.name: can't load the config and tokenizer of {base.name} ({first_line(error)}). "
            "Name a model that has both."
        ) from None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # With no tokenizer files, transformers builds a tokenizer that holds only special tokens.
    if backend is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"model.name: {base.name} has no tokenizer.json. Save the model's tokenizer beside it.")
    text = config.get_text_config()
    if tokenizer.eos_token_id is None or tokenizer.eos_token_id >= text.vocab_size:
        raise InputError(
            f"model.name: the tokenizer of {base.name} has no EOS token that the model knows, and examples "
            "end with one. Set eos_token in its tokenizer_config.json."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"model.name: {base.name} is quantised. Name the unquantised model.")
    network = outline_network(base, config, job.lora)
    encoder = Encoder(
        backend.to_str(),
        backend.encode_special_tokens,
        tokenizer.eos_token_id,
        text.vocab_size,
        job.data.max_seq_len,
    )
    rope = flatten(getattr(text, "rope_parameters", None) or {})
    return Outline(
        encoder,
        network.total_parameters,
        network.trainable_parameters,
        context=getattr(text, "max_position_embeddings", None),
        # Past its context, dynamic RoPE remembers the longest row that the worker has seen.
        extrapolates=bool(rope) and "dynamic" not in rope.values(),
    )
