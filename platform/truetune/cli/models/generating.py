"""`truetune generate`: finds the model, and prompts it as it was trained."""

import secrets
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace

from truetune.cli.constraining import AnswerForm
from truetune.cli.models.asking import Asking, chat_settings, prompt_tokens
from truetune.cli.serving.chatting import chat
from truetune.cli.serving.opened import OpenedModel
from truetune.cli.serving.responder import Manner, Responder
from truetune.data.examples import ExampleImage
from truetune.data.randomness import key
from truetune.data.strict_json import RowError
from truetune.data.tokenize.asking import answer_to_score, text_tokens
from truetune.errors import InputError
from truetune.evaluation.task import probability_of
from truetune.job.model_head import ModelHead
from truetune.model.sampling.contract import Decoding, Prompt


@dataclass(frozen=True)
class GenerateOptions:
    model: str
    asking: Asking
    answer: str | None  # for a reward model to score
    form: AnswerForm
    max_new_tokens: int
    temperature: float
    seed: int | None
    trust_remote_code: bool

    def draws(self) -> int:
        """Returns the key of an answer's random draws."""
        return key("sample", secrets.randbits(64) if self.seed is None else self.seed)


def generate(options: GenerateOptions) -> None:
    with ExitStack() as stack:
        model = OpenedModel.of(options.model, options.trust_remote_code, stack)
        task = options.form.held(replace(model.task, max_new_tokens=options.max_new_tokens))
        prompt, images = _tokens(options, model)
        if task.context and len(prompt) >= task.context:
            raise InputError(
                f"PROMPT: is {len(prompt):,} tokens, and the model was made for {task.context:,}. Shorten it."
            )
        sampler = model.load(sees=bool(images), is_fast=False)
    asked = Prompt(prompt, task.room(prompt), options.draws(), images=images)
    answer = sampler([asked], Decoding(task.stops, options.temperature, constraint=task.constraint))[0]
    print(task.written(answer), flush=True)
    if model.files.head and model.files.head.labels:
        print(f"Probability: {probability_of(answer):.4f}", file=sys.stderr)
    if not task.has_stopped(answer):
        print(f"Warning: it was cut off after {asked.room:,} tokens. Raise --max-new-tokens.", file=sys.stderr)


def converse(options: GenerateOptions) -> None:
    asking = options.asking
    if asking.images or asking.as_is or asking.chat is not None or options.answer is not None:
        raise InputError(
            "--image, --as-is, --chat, --no-chat and --answer go with a PROMPT. Add one, or leave them out."
        )
    with ExitStack() as stack:
        model = OpenedModel.of(options.model, options.trust_remote_code, stack)
        if model.files.head == ModelHead():
            raise InputError(f"PROMPT: {options.model} is a reward model, and doesn't chat. Give it one, and --answer.")
        task = options.form.held(replace(model.task, max_new_tokens=options.max_new_tokens))
        settings = chat_settings(asking, model.prompting)
        responder = Responder(model, model.load(sees=False, is_fast=False))

    def manner() -> Manner:
        return Manner(task.max_new_tokens, options.temperature, key=options.draws(), constraint=task.constraint)

    chat(responder, [{"role": "system", "content": settings["system"] or ""}], settings["tools"] or [], manner)


def _tokens(options: GenerateOptions, model: OpenedModel) -> tuple[list[int], tuple[ExampleImage, ...]]:
    tokenizer, text = model.task.tokenizer, options.asking.prompt
    if model.files.head != ModelHead():
        if options.answer is not None:
            raise InputError(f"--answer: {options.model} is no reward model, so it scores none. Leave it out.")
        return prompt_tokens(options.asking, tokenizer, model.prompting)
    if options.asking.images:
        raise InputError("--image: a reward model reads only text. Leave it out.")
    if options.answer is None:  # then PROMPT has the answer too
        stop = tokenizer.backend.token_to_id(model.prompting.stop_token or "")
        return [*text_tokens(text, tokenizer, model.prompting), tokenizer.eos_id if stop is None else stop], ()
    try:
        return answer_to_score(text, options.answer, tokenizer, model.prompting), ()
    except RowError as error:
        raise InputError(error.problem, error.fix, "PROMPT") from None
