"""`truetune generate`: finds the model, and prompts it as it was trained."""

import re
import secrets
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from truetune.data.prompting import Prompting
from truetune.data.randomness import key
from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ChatTemplate
from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.data.tokenize.row_tokenizer import added_bos
from truetune.errors import InputError, refusing_model
from truetune.preflight.named_models import find_named, run_of


@dataclass(frozen=True)
class GenerateOptions:
    model: str
    prompt: str
    system: str | None
    chat: bool | None
    max_new_tokens: int
    temperature: float
    seed: int | None
    trust_remote_code: bool


def generate(options: GenerateOptions) -> None:
    with ExitStack() as stack:
        base, record = find_named(options.model, options.trust_remote_code, stack), run_of(options.model)

        from transformers import AutoConfig

        from truetune.model.device import NO_KERNELS, choose_device, count_gpus
        from truetune.model.forward import EagerForward
        from truetune.model.loading import load_model
        from truetune.model.sampler import Prompt, sample

        with refusing_model(f"MODEL: {options.model}", f"MODEL: {options.model} can't be loaded", "Name another."):
            tokenizer = load_tokenizer(base)
            AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
        prompt = _tokens(options, tokenizer, record.prompting if record else None)
        device, _ = choose_device(bool(count_gpus()), "auto", NO_KERNELS)
        model = load_model(base, device, frozen=True)
    context = getattr(model.module.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if len(prompt) >= context:
        raise InputError(f"PROMPT: is {len(prompt):,} tokens, and the model was made for {context:,}. Shorten it.")
    own, most = model.module.generation_config.eos_token_id, min(options.max_new_tokens, context - len(prompt))
    stops = [*stop_ids(tokenizer), *(own if isinstance(own, list) else [own] * (own is not None))]
    asked = Prompt(prompt, most, key("sample", secrets.randbits(64) if options.seed is None else options.seed))
    # For one prompt, the packed forward pass wouldn't repay its parity check.
    tokens = sample(model, EagerForward(model.module, device), [asked], stops, options.temperature)[0].tokens
    text = tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens)
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text))
    if tokens[-1] not in stops:
        print(f"Warning: it was cut off after {most:,} tokens. Raise --max-new-tokens.", file=sys.stderr)


def _tokens(options: GenerateOptions, tokenizer: Any, prompting: Prompting | None) -> list[int]:
    template = ChatTemplate.of(tokenizer)
    is_chat = (prompting.chat if prompting else bool(template)) if options.chat is None else options.chat
    if not options.prompt:
        raise InputError("PROMPT: is empty. Give the model some text.")
    if not is_chat:
        if options.system:
            raise InputError("--system: the model is given plain text, which has no system message. Add --chat.")
        bos = None if prompting and prompting.pair_tokens == "apart" else added_bos(tokenizer)
        return [bos] * (bos is not None) + tokenizer.encode(options.prompt, add_special_tokens=False)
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
