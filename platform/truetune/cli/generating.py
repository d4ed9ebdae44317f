"""`truetune generate`: finds the model, and prompts it as it was trained."""

import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from truetune.cli.models import find_adapter, find_base
from truetune.data.rows import CHAT, PAIR, TEXT
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ChatTemplate
from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.errors import InputError, refusing_model
from truetune.export.merge.adapters import CONFIG
from truetune.job.base_model import is_hub_adapter
from truetune.job.model_files import ModelFiles
from truetune.runs.folder import RunFolder
from truetune.runs.record import RunRecord, finished_record, read_record
from truetune.storage.location import locate


@dataclass(frozen=True)
class GenerateOptions:
    model: str
    prompt: str
    system: str | None
    chat: bool | None
    max_new_tokens: int
    temperature: float
    trust_remote_code: bool


def generate(options: GenerateOptions) -> None:
    with ExitStack() as stack:
        base, kinds = _find(options, stack)

        import torch
        from transformers import AutoConfig

        from truetune.model.device import NO_KERNELS, choose_device, count_gpus
        from truetune.model.loading import load_model
        from truetune.model.sampler import sample

        with refusing_model(f"MODEL: {options.model}", f"MODEL: {options.model} can't be loaded", "Name another."):
            tokenizer = load_tokenizer(base)
            AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
        prompt = _tokens(options, tokenizer, kinds)
        device, _ = choose_device(bool(count_gpus()), "auto", NO_KERNELS)
        model = load_model(base, device, frozen=True).module
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if len(prompt) >= context:
        raise InputError(f"PROMPT: is {len(prompt):,} tokens, and the model was made for {context:,}. Shorten it.")
    own, most = model.generation_config.eos_token_id, min(options.max_new_tokens, context - len(prompt))
    stops = [*stop_ids(tokenizer), *(own if isinstance(own, list) else [own] * (own is not None))]
    torch.seed()
    tokens = sample(model, prompt, stops, most, options.temperature)
    text = tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens)
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text))
    if tokens[-1] not in stops:
        print(f"Warning: it was cut off after {most:,} tokens. Raise --max-new-tokens.", file=sys.stderr)


def _find(options: GenerateOptions, stack: ExitStack) -> tuple[ModelFiles, list[str] | None]:
    """Returns the model, merged if it is an adapter, and the kinds of row that it was trained on, if a run says."""
    path, name, kinds = locate(options.model), options.model, None
    if (run := RunFolder(path)).record.is_file():
        kinds, name, path = _kinds(finished_record(run)), str(run.model), run.model
    elif path.name in ("model", "adapter") and (run := RunFolder(path.parent)).record.is_file():
        kinds = _kinds(read_record(run))
    if (path / CONFIG).is_file() or (path.is_local and not path.exists() and is_hub_adapter(name)):
        from truetune.export.merge.merging import check_merge
        from truetune.export.merge.writing import write_merge

        adapter = find_adapter(name, stack)
        if not (made_for := adapter.settings.base_model_name_or_path):
            raise InputError(
                f"{name}: doesn't name its base model. Give it one with `truetune merge`, and try the result."
            )
        base = find_base(made_for, adapter.settings.revision, options.trust_remote_code, f"The base of {name}")
        name = stack.enter_context(TemporaryDirectory(prefix=".truetune-"))
        write_merge(check_merge(base, [adapter], "F32"), Path(name))
    return find_base(name, None, options.trust_remote_code, "MODEL"), kinds


def _kinds(record: RunRecord) -> list[str]:
    """Returns the kinds of row that a run trained on. Pairs that were tokenised whole are prompted as texts are."""
    is_whole = record["job"]["data"].get("pair_tokens") == "whole"
    return [TEXT if kind == PAIR and is_whole else kind for kind in record.get("kinds", [PAIR])]


def _tokens(options: GenerateOptions, tokenizer: Any, kinds: list[str] | None) -> list[int]:
    template = ChatTemplate.of(tokenizer)
    is_chat = (CHAT in kinds if kinds else bool(template)) if options.chat is None else options.chat
    if not options.prompt:
        raise InputError("PROMPT: is empty. Give the model some text.")
    if not is_chat:
        if options.system:
            raise InputError("--system: the model is given plain text, which has no system message. Add --chat.")
        return tokenizer.encode(options.prompt, add_special_tokens=PAIR not in (kinds or ()))
    if template is None:
        raise InputError(f"--chat: {options.model} has no chat template. Leave it out.")
    system = [{"role": "system", "content": options.system}] if options.system else []
    try:
        text = template.render([*system, {"role": "user", "content": options.prompt}], prompting=True)
    except RowError as error:
        raise InputError(
            f"PROMPT: {str(error).partition('. Change')[0]}. Leave out --system, or pass --no-chat."
        ) from None
    return tokenizer.encode(text, add_special_tokens=False)
