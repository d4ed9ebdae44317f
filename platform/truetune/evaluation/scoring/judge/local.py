"""A judge that Truetune loads itself, in a scorer's process. Its score is its probability of Yes against No."""

import functools
import hashlib
import json
import math
import os
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from truetune.data.strict_json import RowError
from truetune.errors import InputError, StorageError
from truetune.evaluation.scoring.attempt import Score, ScorerError
from truetune.evaluation.scoring.judge.messages import Case, messages_for
from truetune.evaluation.scoring.place import Place
from truetune.job.base_model import fetch_pinned
from truetune.job.model_files import ModelFiles
from truetune.model.sampling.contract import Prompt

KEY = "scoring.judge.model"
REPLY = "Does the answer meet the rubric? Reply Yes or No, and then say why in one sentence."
VERDICTS = "Yes", "No"
REASON_TOKENS = 48


@dataclass(frozen=True)
class LocalJudge:
    name: str  # a hub id, a URI, or a folder's absolute path
    revision: str | None  # the hub's commit
    model_pin: str  # that, or the hash of the folder's files
    rubric: str

    @staticmethod
    def of(name: str, revision: str | None, rubric: str) -> "LocalJudge":
        files, model_pin = _find(name, revision)
        return LocalJudge(files.name, files.revision, model_pin, rubric)

    @property
    def pin(self) -> str:
        return hashlib.sha256(json.dumps(["local", self.model_pin, self.rubric]).encode()).hexdigest()

    def ask(self, case: Case, what: str, place: Place) -> Score:
        """Returns the verdict. One process holds the model and takes the cases in turn, each by itself."""
        alone = place.with_one_process()
        return alone.call(partial(_judge, self, place.gpu, case, what), what, _setup_of(self, place.gpu), self.pin)


def _find(name: str, revision: str | None) -> tuple[ModelFiles, str]:
    """Returns the model's files on this machine, and their pin."""
    try:
        return fetch_pinned(name, revision, "scoring.judge", KEY)
    except (InputError, StorageError) as error:
        raise type(error)(f"{error} If a server has the judge, add scoring.judge.url or --judge-url.") from None


@functools.cache
def _setup_of(judge: LocalJudge, gpu: int) -> partial[None]:
    return partial(_load, judge, gpu)


def _load(judge: LocalJudge, gpu: int) -> None:
    _loaded(judge, gpu)


def _judge(judge: LocalJudge, gpu: int, case: Case, what: str) -> Score:
    return _loaded(judge, gpu).judge(case, what)


class _LoadedJudge:
    """Lives in the scorer's process, the only one that imports torch for it."""

    def __init__(self, judge: LocalJudge, gpu: int) -> None:
        from truetune.data.tokenize.chat_template import ChatTemplate
        from truetune.data.tokenize.loading import load_tokenizer
        from truetune.data.tokenize.row_tokenizer import added_bos
        from truetune.errors import refusing_model
        from truetune.model.inference import context_of, load_scorer

        files, model_pin = _find(judge.name, judge.revision)
        if model_pin != judge.model_pin:
            raise ScorerError(
                f"{KEY}: on {os.uname().nodename}, {files.folder} isn't the judge that the command began with. "
                "Put that model back."
            )
        where, allow = f"{KEY}: {judge.name}", "serve it, and give its URL"
        with refusing_model(where, f"{where} can't be loaded", "Name a causal language model.", allow):
            self._tokenizer = load_tokenizer(files)
            self._model, self._forward = load_scorer(files, gpu)
        self._judge, self._template, self._bos = judge, ChatTemplate.of(self._tokenizer), added_bos(self._tokenizer)
        self._added = self._tokenizer.get_added_vocab()
        self._context = context_of(self._model.module)

    def judge(self, case: Case, what: str) -> Score:
        import torch

        prompt, (yes, no) = self._prompt(case)
        if (room := min(REASON_TOKENS, self._context - len(prompt))) < 1:
            raise ScorerError(
                f"{what} has {len(prompt):,} tokens to read, and {self._judge.name} takes {self._context:,}. "
                "Shorten the rubric or the answers, or name a judge with a longer context.",
                self._judge.pin,
            )
        with torch.no_grad(), self._decoder(len(prompt) + room) as decoder:
            logits = decoder.start([Prompt(prompt, room)], room)[0]
            value = float(logits[[yes[0], no[0]]].double().softmax(0)[0])
            verdict = yes if value >= 0.5 else no
            said = verdict[:1]
            while len(said) < room:  # the rest of the likelier verdict, and then the likeliest tokens
                likeliest = int(decoder.advance(said[-1:])[0].argmax())
                token = verdict[len(said)] if len(said) < len(verdict) else likeliest
                if token in self._added.values():  # such as the end of its turn
                    break
                said.append(token)
        if math.isnan(value):
            raise ScorerError(f"{what} gave NaN. Check the weights of {self._judge.name}.", self._judge.pin)
        return Score(value, self._tokenizer.decode(said).strip())

    def _prompt(self, case: Case) -> tuple[list[int], list[list[int]]]:
        """Returns the tokens up to where the two verdicts part, and each verdict's tokens from there on."""
        system, user = messages_for(self._judge.rubric, REPLY, case, self._added)
        user = user | {"content": f"{user['content']}\n\n{REPLY}"}  # a small model heeds what it read last
        text, opening = self._rendered(system, user), [] if self._template or self._bos is None else [self._bos]
        both = [opening + self._tokenizer.encode(text + each, add_special_tokens=False) for each in VERDICTS]
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*both, strict=False))))
        if shared == min(map(len, both)):
            raise ScorerError(f"{KEY}: the tokenizer of {self._judge.name} can't tell Yes from No. Name another model.")
        return both[0][:shared], [each[shared:] for each in both]

    def _rendered(self, system: dict[str, str], user: dict[str, str]) -> str:
        """Returns the text that a verdict follows at once, with no reasoning before it."""
        joined = f"{system['content']}\n\n{user['content']}"
        if not self._template:
            return f"{joined}\n\nVerdict: "
        try:
            text = self._template.render([system, user], prompting=True)
        except RowError:
            text = ""
        if self._judge.rubric.strip() not in text:  # the template refuses a system message, or drops it
            text = self._template.render([user | {"content": joined}], prompting=True)
        if text.rstrip().endswith("<think>"):
            return f"{text}\n</think>\n\n"
        if "</think>" in self._added and not text.rstrip().endswith("</think>"):
            return f"{text}<think>\n\n</think>\n\n"
        return text

    def _decoder(self, longest: int) -> Any:
        from truetune.model.forward.packed import PackedForward
        from truetune.model.sampling.decoders import CachedDecoder, OwnCacheDecoder
        from truetune.model.sampling.sampler import has_own_cache

        if isinstance(self._forward, PackedForward) and not has_own_cache(self._model, self._forward, longest):
            return CachedDecoder(self._forward)
        return OwnCacheDecoder(self._model.module, self._forward.device)


_loaded = functools.cache(_LoadedJudge)
