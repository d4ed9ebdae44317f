"""What can be known of a job's models without their weights."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.teacher_match import match_teacher
from truetune.errors import InputError, first_line
from truetune.job.base_model import ModelFiles
from truetune.job.schema import Job, flatten

if TYPE_CHECKING:
    from truetune.model.loading import Sizes


@dataclass(frozen=True)
class ModelInfo:
    config: Any
    tokenizer: RowTokenizer
    sizes: "Sizes"
    context: int | None  # the positions that the model was made for
    extrapolates: bool  # whether it can be trained past them
    teacher: "ModelInfo | None" = None


def read_model_info(job: Job, base: ModelFiles, teacher: ModelFiles | None = None) -> ModelInfo:
    info = _read(job, base, is_student=True)
    if teacher is None:
        return info
    teachers = _read(job, teacher, is_student=False)
    return replace(info, tokenizer=match_teacher(info.tokenizer, teachers.tokenizer), teacher=teachers)


def _read(job: Job, base: ModelFiles, is_student: bool) -> ModelInfo:
    # These take seconds to import, and a wrong pin or a finished run shouldn't wait for them.
    from transformers import AutoConfig

    from truetune.data.tokenize.loading import load_tokenizer
    from truetune.export.random_start import reshape
    from truetune.model.loading import load_meta_model

    try:
        config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
        tokenizer = load_tokenizer(base)
    except Exception as error:  # transformers has no error of its own for a file that it can't use
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{base.section}.name: {base.name} runs code of its own. "
                f"Read it, then set {base.section}.trust_remote_code to true."
            ) from None
        raise InputError(
            f"{base.section}.name: can't load the config and tokenizer of {base.name} ({first_line(error)}). "
            "Name a model that has both."
        ) from None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # With no tokenizer files, transformers builds a tokenizer that holds only special tokens.
    if backend is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"{base.section}.name: {base.name} has no tokenizer.json. Save the model's tokenizer beside it."
        )
    config = reshape(config, base, job.model.config if is_student else None)
    text = config.get_text_config()
    if is_student and (tokenizer.eos_token_id is None or tokenizer.eos_token_id >= text.vocab_size):
        raise InputError(
            f"{base.section}.name: the tokenizer of {base.name} has no EOS token that the model knows, and examples "
            "end with one. Set eos_token in its tokenizer_config.json."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"{base.section}.name: {base.name} is quantised. Name the unquantised model.")
    loaded = load_meta_model(base, config, job.lora if is_student else None)
    rope = flatten(getattr(text, "rope_parameters", None) or {})
    return ModelInfo(
        config,
        RowTokenizer.of(tokenizer, text.vocab_size, job.data.max_seq_len),
        loaded.sizes,
        context=getattr(text, "max_position_embeddings", None),
        # Past its context, dynamic RoPE remembers the longest row that the worker has seen.
        extrapolates=bool(rope) and "dynamic" not in rope.values(),
    )
