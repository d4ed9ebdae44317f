"""What can be known of a job's models without their weights."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.teacher_match import match_teacher
from truetune.errors import InputError, refusing_model
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Lora, flatten

if TYPE_CHECKING:
    from truetune.model.loading import Sizes


@dataclass(frozen=True)
class ModelInfo:
    config: Any
    tokenizer: RowTokenizer
    sizes: "Sizes"
    context: int | None  # the positions that the model was made for
    extrapolates: bool  # whether it can be trained past them
    module: Any  # with no weights
    teacher: "ModelInfo | None" = None

    def obstacle(self, longest: int) -> str | None:
        """Returns why the model will take the plain path, if that shows before its weights are loaded."""
        from truetune.model.obstacles import known_obstacle

        return known_obstacle(self.module, longest)


def read_model_info(
    base: ModelFiles,
    max_seq_len: int,
    lora: Lora | None = None,
    changes: dict[str, Any] | None = None,
    teacher: ModelFiles | None = None,
) -> ModelInfo:
    """Reads and checks a model's config, with any `changes` to it, and its tokenizer; and the teacher's."""
    # These take seconds to import, and a wrong pin or a finished run shouldn't wait for them.
    from transformers import AutoConfig

    from truetune.data.tokenize.loading import load_tokenizer
    from truetune.export.random_start import reshape
    from truetune.model.loading import load_meta_model

    key, allow = f"{base.section}.name", f"set {base.section}.trust_remote_code to true"
    problem = f"{key}: can't load the config and tokenizer of {base.name}"
    with refusing_model(f"{key}: {base.name}", problem, "Name a model that has both.", allow):
        config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
        tokenizer = load_tokenizer(base)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # With no tokenizer files, transformers builds a tokenizer that holds only special tokens.
    if backend is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {base.name} has no tokenizer.json. Save the model's tokenizer beside it.")
    config = reshape(config, base, changes)
    text = config.get_text_config()
    if base.section == "model" and (tokenizer.eos_token_id is None or tokenizer.eos_token_id >= text.vocab_size):
        raise InputError(
            f"{key}: the tokenizer of {base.name} has no EOS token that the model knows, and examples "
            "end with one. Set eos_token in its tokenizer_config.json."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"{key}: {base.name} is quantised. Name the unquantised model.")
    meta = load_meta_model(base, config, lora)
    row_tokenizer = RowTokenizer.of(tokenizer, text.vocab_size, max_seq_len)
    of_teacher = read_model_info(teacher, max_seq_len) if teacher else None
    rope = flatten(getattr(text, "rope_parameters", None) or {})
    return ModelInfo(
        config,
        match_teacher(row_tokenizer, of_teacher.tokenizer) if of_teacher else row_tokenizer,
        meta.sizes,
        context=getattr(text, "max_position_embeddings", None),
        # Past its context, dynamic RoPE remembers the longest row that the worker has seen.
        extrapolates=bool(rope) and "dynamic" not in rope.values(),
        module=meta.module,
        teacher=of_teacher,
    )
