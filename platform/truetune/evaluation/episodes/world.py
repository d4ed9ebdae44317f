"""What answers the model in an episode: its tools and its environment. They run as scorers do, side by side."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from truetune.data.conversation import Message
from truetune.data.strict_json import RowError
from truetune.data.tokenize.question import Question
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import InputError, TruetuneError, quote
from truetune.evaluation.call_probes import call_syntax
from truetune.evaluation.episodes import functions
from truetune.evaluation.episodes.turn_tokens import tokens_between
from truetune.evaluation.scoring.call_syntax import CallSyntax
from truetune.evaluation.scoring.messages import as_message
from truetune.evaluation.scoring.place import Place
from truetune.evaluation.scoring.pool import NoResult
from truetune.job.method import Episodes
from truetune.job.schema import Scoring
from truetune.job.user_code import UserFunction
from truetune.model.sampling.contract import Answer, Prompt

UNREADABLE = "Error: the call can't be read."
MOST_AT_ONCE = 256  # calls of one worker
MOST_CALLS = 16  # of one answer that are run


@dataclass(frozen=True)
class World:
    tools: tuple[UserFunction, ...]
    schemas: tuple[dict[str, Any], ...]  # of the tools, as the prompts list them
    env: UserFunction | None
    settings: Episodes
    place: Place
    syntax: CallSyntax | None = None  # how the model's template writes a call

    @staticmethod
    def of(settings: Episodes, scoring: Scoring, keys: tuple[str, str]) -> "World":
        """Reads the files, and loads them once. `keys` are what messages call the settings of tools and environment."""
        tools = tuple(UserFunction.read(named, keys[0]) for named in settings.tools)
        if len({tool.name for tool in tools}) < len(tools):
            raise InputError(f"{keys[0]}: two tools have one name. Rename one of the functions.")
        env = UserFunction.read(settings.env, keys[1]) if settings.env else None
        return World(tools, _described(tools, env, scoring.timeout_seconds), env, settings, Place(scoring))

    def for_model(self, tokenizer: RowTokenizer, setting: str) -> "World":
        """Raises unless the model's chat template can hold such episodes. `setting` is how a user names another."""
        fix = f"Set {setting} to chatml, plain or a .jinja file that has tools."
        if not tokenizer.template:
            raise InputError(f"Episodes are conversations, and the model has no chat template. {fix}")
        syntax = call_syntax(tokenizer.template) if self.tools else None
        if self.tools and not syntax:
            raise InputError(f"The model's chat template has no way to write a tool call that can be read back. {fix}")
        return replace(self, syntax=syntax)

    @property
    def pins(self) -> list[object]:
        """All that decides what it replies."""
        return [[(each.name, each.pin) for each in filter(None, (*self.tools, self.env))], self.settings.max_reply]

    def reply(self, ended: Sequence[tuple[Prompt, Answer]], tokenizer: RowTokenizer) -> list[list[int] | None]:
        """Reads the turn that each answer has just ended, and adds it and its replies to the answer's episode.

        Returns the tokens that each answer goes on after, or None where the episode is over.
        """
        for _, answer in ended:
            written = tokenizer.decode(answer.tokens[answer.episode.turn_start : -1])
            schemas = {each["function"]["name"]: each["function"].get("parameters", {}) for each in self.schemas}
            message = as_message(written, self.syntax, schemas, len(answer.episode.messages))
            answer.episode.messages.append(message)
            answer.episode.turns += 1
        calls = [self._calls_for(prompt, answer) for prompt, answer in ended]
        every = [call for some in calls for call in some]
        results = iter(self.place.side_by_side(every, at_once=min(len(every), MOST_AT_ONCE)))
        return [
            self._go_on(*pair, [next(results) for _ in some], tokenizer)
            for pair, some in zip(ended, calls, strict=True)
        ]

    def _calls_for(self, prompt: Prompt, answer: Answer) -> list[Any]:
        """Returns a function for each reply that the answer's last turn asks for."""
        episode, question = answer.episode, prompt.about
        if episode.turns >= self.settings.max_turns:
            return []
        about = [self.pins, prompt.key, answer.tokens]
        if calls := episode.messages[-1].get("tool_calls"):
            return [partial(self._stored, [*about, n], partial(self._tool, call, n)) for n, call in enumerate(calls)]
        if self.env:
            return [partial(self._stored, about, partial(self._env, question, list(episode.messages)))]
        return []

    def _stored(self, about: list[object], make: Any, place: Place) -> Any:
        try:
            return place.journal.get_or_make(about, partial(make, place))
        except TruetuneError as error:  # it travels with its answer, so that sharded workers stay in step
            return error

    def _tool(self, call: dict[str, Any], number: int, place: Place) -> dict[str, Any]:
        name, tools = call["function"]["name"], {tool.name: tool for tool in self.tools}
        text, failed = f"Error: there is no tool {name}. The tools are {', '.join(tools)}.", True
        if call.get("is_malformed"):
            text = UNREADABLE
        elif number >= MOST_CALLS:
            text = f"Error: only {MOST_CALLS} calls are run at a time."
        elif name in tools:
            work = partial(functions.call_tool, tools[name], call["function"]["arguments"], self.settings.max_reply)
            try:
                text, failed = place.pool.call(work, place.settings.timeout_seconds, _setup_of(tools[name]))
            except NoResult as cause:
                place.raise_if_given_up()
                text = f"Error: the tool {cause}."
        return {
            "message": {"role": "tool", "name": name, "tool_call_id": call["id"], "content": text},
            "failed": failed,
        }

    def _env(self, question: Question, turns: list[Message], place: Place) -> dict[str, Any]:
        assert self.env
        what = f"{self.env.file}:{self.env.name}, on the row {quote(question.id)},"
        messages = [*(question.context or ()), *turns]
        work = partial(functions.call_env, self.env, messages, question.metadata, self.settings.max_reply, what)
        reply = place.call(work, what, _setup_of(self.env))
        return {"message": None if reply is None else {"role": "user", "content": reply}, "failed": False}

    def _go_on(self, prompt: Prompt, answer: Answer, results: list[Any], tokenizer: RowTokenizer) -> list[int] | None:
        episode = answer.episode
        turn = episode.messages[-1]
        for call in turn.get("tool_calls", ()):
            call.pop("is_malformed", None)
        if failures := [each for each in results if isinstance(each, TruetuneError)]:
            episode.failure = failures[0]
            return None
        episode.failed_calls += sum(each["failed"] for each in results)
        if not (replies := [each["message"] for each in results if each["message"]]):
            return None
        try:
            tokens = tokens_between(turn, replies, tokenizer)
        except RowError as error:
            episode.failure = InputError(error.problem, error.fix, f"The row {quote(prompt.about.id)}")
            return None
        if len(answer.tokens) + len(tokens) >= prompt.room:
            episode.is_cut_off = True
            return None
        episode.messages += json.loads(json.dumps(replies))  # copies, since the journal keeps its own
        return tokens


@cache
def _setup_of(function: UserFunction) -> partial[None]:
    return partial(functions.load, function)


@cache
def _described(tools: tuple[UserFunction, ...], env: UserFunction | None, seconds: float) -> tuple[dict[str, Any], ...]:
    """Loads each file in a scorer's process, once for all of a sweep's trials, and returns the tools' schemas."""
    place = Place(Scoring(timeout_seconds=max(seconds, 60)))
    try:
        if env:
            place.call(partial(functions.check_env, env), f"{env.file}: loading it", _setup_of(env))
        return tuple(place.call(partial(functions.schema_of, x), f"{x.file}: loading it", _setup_of(x)) for x in tools)
    finally:
        place.pool.close()
