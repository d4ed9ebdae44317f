"""A finished reward model as a scorer. It is loaded once, in a scorer's process, and reads each prompt once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from truetune.data.examples import read_at_its_end
from truetune.data.strict_json import RowError
from truetune.errors import InputError, quote
from truetune.evaluation.scoring.attempt import Attempt, Score, ScorerError
from truetune.evaluation.scoring.place import Place
from truetune.job.base_model import fetch_pinned
from truetune.job.model_head import ModelHead, saved_head
from truetune.job.schema import REWARD_MODEL
from truetune.storage.location import locate


@dataclass(frozen=True)
class RewardScorer:
    model: str  # a hub id, a URI, or a folder's absolute path
    revision: str | None  # the hub's commit
    pin: str  # that, or the hash of the folder's files
    name: ClassVar[str] = REWARD_MODEL
    file: ClassVar[None] = None
    takes_groups: ClassVar[bool] = True

    @staticmethod
    def of(named: str, key: str) -> "RewardScorer":
        """Finds the reward model that a scorer's name points to: a finished run, a model's folder or a hub id."""
        if (locate(named) / "run.json").is_file():
            if not (locate(named) / "model" / "config.json").is_file():
                raise InputError(f"{key}: the run {named} has no model/ yet. Run its job to the end.")
            named = str(locate(named) / "model")
        files, pin = fetch_pinned(named, None, key, key)
        if saved_head(files.folder) != ModelHead():
            raise InputError(f"{key}: {named} is no reward model. Name a run whose job has `reward_model: {{}}`.")
        return RewardScorer(files.name, files.revision, pin)

    def __call__(self, attempts: Sequence[Attempt], place: Place) -> list[Score]:
        what = f"The reward model, on the row {quote(attempts[0].id)},"
        work = partial(_score, self, place.gpu, attempts, what)
        return place.with_one_process().call(work, what, _setup_of(self, place.gpu))


@functools.cache
def _setup_of(model: RewardScorer, gpu: int) -> partial[None]:
    return partial(_load, model, gpu)


def _load(model: RewardScorer, gpu: int) -> None:
    _loaded(model, gpu)


def _score(model: RewardScorer, gpu: int, attempts: Sequence[Attempt], what: str) -> list[Score]:
    try:
        return list(map(Score, _loaded(model, gpu).scores(attempts)))
    except RowError as error:
        raise ScorerError(f"{what} fails: {error}") from None


class _Loaded:
    """Lives in the scorer's process, the only one that imports torch for it."""

    def __init__(self, model: RewardScorer, gpu: int) -> None:
        from truetune.data.prompting import Prompting, prompting_in
        from truetune.data.tokenize.loading import load_tokenizer
        from truetune.data.tokenize.row_tokenizer import RowTokenizer
        from truetune.model.inference import context_of, load_scorer

        files, pin = fetch_pinned(model.model, model.revision, REWARD_MODEL, REWARD_MODEL)
        if pin != model.pin:
            raise ScorerError(f"{files.folder}: isn't the reward model that the command began with. Put that back.")
        loaded, self._forward = load_scorer(files, gpu)
        vocabulary = loaded.module.config.get_text_config().vocab_size
        self._tokenizer = RowTokenizer.of(load_tokenizer(files), vocabulary, context_of(loaded.module))
        self._prompting = prompting_in(files.folder) or Prompting(chat=bool(self._tokenizer.template))

    def scores(self, attempts: Sequence[Attempt]) -> list[float]:
        from truetune.data.tokenize.asking import answer_to_score

        examples = []
        for each in attempts:
            before = [*(each.context or ()), *each.turns[:-1]] or each.prompt
            tokens = answer_to_score(before, each.answer, self._tokenizer, self._prompting, each.tools)
            examples.append(read_at_its_end(tokens, shares_prompt=True))
        outputs = (self._forward(some) for some in self._forward.micro_batches(examples))
        return [score for output in outputs for score in output.logits(slice(None))[:, 0].tolist()]


_loaded = functools.cache(_Loaded)
