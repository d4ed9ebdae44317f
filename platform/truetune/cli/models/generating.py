"""`truetune generate`: finds the model, and prompts it as it was trained."""

import secrets
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace

from truetune.cli.models.asking import Asking, prompt_tokens
from truetune.data.prompting import Prompting
from truetune.data.randomness import key
from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import InputError, refusing_model
from truetune.export.assets import own_stops
from truetune.preflight.candidates import saved_prompting
from truetune.preflight.named_models import find_named


@dataclass(frozen=True)
class GenerateOptions:
    model: str
    asking: Asking
    max_new_tokens: int
    temperature: float
    seed: int | None
    trust_remote_code: bool


def generate(options: GenerateOptions) -> None:
    with ExitStack() as stack:
        base = find_named(options.model, options.trust_remote_code, stack)

        from transformers import AutoConfig

        from truetune.model.device import NO_KERNELS, inference_device
        from truetune.model.forward.contract import EagerForward
        from truetune.model.gpus import uses_gpu
        from truetune.model.sampling.contract import Decoding, Prompt
        from truetune.model.sampling.sampler import ModelSampler
        from truetune.model.vision.sight import Sight
        from truetune.model.weights.loading import load_model

        with refusing_model(f"MODEL: {options.model}", f"MODEL: {options.model} can't be loaded", "Name another."):
            tokenizer = load_tokenizer(base)
            config = AutoConfig.from_pretrained(base.folder, trust_remote_code=base.trust_remote_code)
            row_tokenizer = RowTokenizer.of(tokenizer, config.get_text_config().vocab_size, sys.maxsize, base)
        prompting = saved_prompting(options.model, base) or Prompting(chat=bool(row_tokenizer.template))
        prompt, images = prompt_tokens(options.asking, row_tokenizer, prompting)
        stops = [*stop_ids(tokenizer), *own_stops(base, config)]
        device, _ = inference_device(uses_gpu(), NO_KERNELS)
        model = load_model(base, device, frozen=True)
        if images:
            model = replace(model, sight=Sight.of(model.module, base))
    context = getattr(model.module.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if len(prompt) >= context:
        raise InputError(f"PROMPT: is {len(prompt):,} tokens, and the model was made for {context:,}. Shorten it.")
    most = min(options.max_new_tokens, context - len(prompt))
    asked = Prompt(
        prompt, most, key("sample", secrets.randbits(64) if options.seed is None else options.seed), images=images
    )
    # For one prompt, the packed forward pass wouldn't repay its parity check.
    sampler = ModelSampler(model, EagerForward(model.module, device))
    tokens = sampler([asked], Decoding(stops, options.temperature))[0].tokens
    print(row_tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens))
    if tokens[-1] not in stops:
        print(f"Warning: it was cut off after {most:,} tokens. Raise --max-new-tokens.", file=sys.stderr)
