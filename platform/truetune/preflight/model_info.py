"""What can be known of a job's models without their weights."""

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.data.tokenize.teacher_match import match_teacher
from truetune.errors import InputError, refusing_model
from truetune.export.assets import own_stops
from truetune.job.model_files import ModelFiles
from truetune.job.schema import TEACHER, Job, Lora, flatten

if TYPE_CHECKING:
    from truetune.model.forward.obstacles import Obstacle
    from truetune.model.weights.loading import Sizes


@dataclass(frozen=True)
class ModelInfo:
    """A model's config, tokenizer and sizes, which are read without loading its weights."""

    config: Any
    tokenizer: RowTokenizer
    sizes: "Sizes"
    context: int | None  # the positions that the model was made for
    extrapolates: bool  # whether it can be trained on examples longer than `context`
    module: Any  # the model on the meta device, with any LoRA applied
    new_tokens: tuple[int, ...]  # the ids of model.new_tokens
    stops: tuple[int, ...]  # the stop tokens that the model's own files name
    all_stops: tuple[int, ...]  # those, the tokenizer's EOS and the chat template's stop tokens
    teacher: "ModelInfo | None" = None

    def for_job(self, job: Job) -> "ModelInfo":
        """Returns a copy whose tokenizer reads rows as the job asks."""
        is_whole = job.data.pair_tokens == "whole"
        prompts_only = job.method.rows == "prompts"
        return replace(self, tokenizer=replace(self.tokenizer, whole_pairs=is_whole, prompts_only=prompts_only))

    @property
    def adapted_ends(self) -> tuple[bool, bool]:
        """Whether LoRA is on the embedding, and whether it is on the head."""
        embedding, head = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        return hasattr(embedding, "base_layer"), hasattr(head, "base_layer")

    def obstacle(self, longest: int) -> "Obstacle | None":
        """Returns what keeps the model from the fast path, if that shows before its weights are loaded."""
        from truetune.model.forward.obstacles import known_obstacle

        return known_obstacle(self.module, longest)


def read_model_info(
    base: ModelFiles,
    max_seq_len: int,
    lora: Lora | None = None,
    changes: dict[str, Any] | None = None,
    teacher: ModelFiles | None = None,
) -> ModelInfo:
    """Reads and checks a model's config and tokenizer, and those of any teacher.

    `changes` are values that replace those in the model's config, as `model.config` gives them.
    """
    # These take seconds to import, and a wrong pin or a finished run shouldn't wait for them.
    from transformers import AutoConfig

    from truetune.data.tokenize.loading import load_tokenizer, stop_ids
    from truetune.export.random_start import reshape
    from truetune.model.weights.dequantised import method_of
    from truetune.model.weights.loading import load_meta_model
    from truetune.model.weights.score_head import with_head

    key = base.name_setting
    is_from_job = base.section in ("model", TEACHER)  # any other model is a command's argument
    allow = f"set {base.section}.trust_remote_code to true" if is_from_job else "pass --trust-remote-code"
    problem = f"{key}: can't load the config and tokenizer of {base.name}"
    with refusing_model(f"{key}: {base.name}", problem, "Name a model that has both.", allow):
        config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
        tokenizer = load_tokenizer(base)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # With no tokenizer files, transformers builds a tokenizer that holds only special tokens.
    if backend is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {base.name} has no tokenizer.json. Save the model's tokenizer beside it.")
    config = with_head(reshape(config, base, changes), base)
    text = config.get_text_config()
    if base.section == "model" and (tokenizer.eos_token_id is None or tokenizer.eos_token_id >= text.vocab_size):
        raise InputError(
            f"{key}: the tokenizer of {base.name} has no EOS token that the model knows, and examples "
            "end with one. Set eos_token in its tokenizer_config.json."
        )
    if method_of(vars(config), base):  # a checkpoint that is stored quantised: the workers dequantise it
        del config.quantization_config
    new_tokens = tuple(tokenizer.convert_tokens_to_ids(list(base.new_tokens)))
    # A tokenizer may have had a few tokens past the model's rows already. Those get rows too.
    new_tokens = tuple(dict.fromkeys([*new_tokens, *range(text.vocab_size, max(new_tokens, default=0))]))
    if max(new_tokens, default=0) >= text.vocab_size and getattr(text, "hidden_size_per_layer_input", 0):
        raise InputError(
            f"model.new_tokens: {base.name} has an embedding for each layer too, which can't be grown. "
            "Name unused tokens that its tokenizer has, such as <unused0>."
        )
    meta = load_meta_model(replace(base, trained_tokens=new_tokens), copy.deepcopy(config), lora)
    vocabulary = meta.module.config.get_text_config().vocab_size
    row_tokenizer = RowTokenizer.of(tokenizer, vocabulary, max_seq_len, base)
    if base.processor_kwargs and base.section == "model":
        if not (processor := row_tokenizer.processors[0]):
            raise InputError(f"model.processor_kwargs: {base.name} has no processor for images. Leave it out.")
        processor.check_arguments(base.processor_kwargs)
    of_teacher = read_model_info(teacher, max_seq_len) if teacher else None
    rope = flatten(getattr(text, "rope_parameters", None) or {})
    return ModelInfo(
        config,
        match_teacher(row_tokenizer, of_teacher.tokenizer) if of_teacher else row_tokenizer,
        meta.sizes,
        context=getattr(text, "max_position_embeddings", None),
        # Dynamic RoPE is ruled out: past the context, it depends on the longest row that the worker has seen so far.
        extrapolates=bool(rope) and "dynamic" not in rope.values(),
        module=meta.module,
        new_tokens=new_tokens,
        stops=own_stops(base, config),
        all_stops=tuple(dict.fromkeys([*stop_ids(tokenizer), *own_stops(base, config)])),
        teacher=of_teacher,
    )
