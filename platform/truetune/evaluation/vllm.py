"""A vLLM server as a `Sampler`. Prompts and answers travel as token ids, so no text is tokenised twice."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from truetune.data.randomness import key
from truetune.distributed.group import ALONE, Group
from truetune.errors import InputError, Stopped, TruetuneError, first_line, quote
from truetune.evaluation.journal import Journal
from truetune.model.sampling.contract import Answer, Decoding, Prompt

API_KEY = "TRUETUNE_SAMPLER_API_KEY"
PATIENCE_S = 900  # for a server that is away, as when it restarts
REQUEST_S, PAUSE_S = 600, 1
MOST_AT_ONCE = 256  # requests of one worker
START_IT = "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True and --enable-lora --max-lora-rank."
# A server takes what a request leaves out from the model's generation_config.json.
UNSHAPED = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "skip_special_tokens": False}


class _NoSuchModel(Exception):
    pass


@dataclass(frozen=True)
class ServedAdapter:
    """A LoRA adapter under the name that the server is to know it by."""

    name: str
    path: Callable[[], str]  # returns its folder as the server sees it, after writing that if need be


@dataclass(frozen=True)
class VllmServer:
    url: str
    setting: str  # what messages call the address: a job's key or a flag
    should_stop: Callable[[], bool] = bool

    def base_id(self, name: str, temperature: float, longest: int) -> str:
        """Returns the server's id of the base model `name`. Raises unless it can sample as it will be asked to."""
        cards = self._base_cards()
        if not (card := next((each for each in cards if _is_model(name, each)), None)):
            served = quote([each.get("root") or each.get("id") for each in cards], 300)
            raise InputError(f"{self.setting}: the server has {served}, and not {name}. Serve that model there.")
        if (most := card.get("max_model_len") or longest) < longest:
            raise InputError(f"{self.setting}: it takes {most:,} tokens. Start it with --max-model-len {longest}.")
        if temperature not in (0, 1) and self._top_logprob(card["id"], temperature) == self._top_logprob(card["id"], 1):
            raise InputError(
                f"{self.setting}: its log-probabilities leave out the temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        return str(card["id"])

    def has(self, name: str) -> bool:
        """Returns whether it was started with the model of this name or path."""
        return any(_is_model(name, card) for card in self._base_cards())

    def _base_cards(self) -> list[dict[str, Any]]:
        return [each for each in self._request("models", None, patience=0).get("data", ()) if not each.get("parent")]

    def complete(
        self, model: str | ServedAdapter, tokens: Sequence[int], room: int, seed: int, decoding: Decoding
    ) -> dict[str, Any]:
        """Returns one answer's `tokens` and their `logprobs`. An adapter that the server lacks is loaded first."""
        body = UNSHAPED | {"prompt": list(tokens), "max_tokens": room, "temperature": decoding.temperature}
        body |= {"seed": seed % 2**63, "logprobs": 0, "return_token_ids": True}
        body |= {"stop_token_ids": list(decoding.stops), "ignore_eos": True}
        body |= {"model": model if isinstance(model, str) else model.name}
        for _ in range(5):  # it may restart again just after loading
            with suppress(_NoSuchModel):
                return self._answer_in(self._request("completions", body))
            if isinstance(model, str):
                break
            self._load(model)
        raise TruetuneError(f"{self.setting}: the server no longer has the model {body['model']}. Serve it again.")

    def unload(self, adapter: str) -> None:
        with suppress(TruetuneError, _NoSuchModel):  # another worker has, or the server is gone and its adapters too
            self._request("unload_lora_adapter", {"lora_name": adapter}, patience=0)

    def _load(self, adapter: ServedAdapter) -> None:
        path = adapter.path()
        try:
            self._request("load_lora_adapter", {"lora_name": adapter.name, "lora_path": path})
        except (_NoSuchModel, InputError) as error:
            if adapter.name not in [each["id"] for each in self._request("models", None)["data"]]:  # by another worker
                raise InputError(
                    f"{self.setting}: the server can't load the adapter in {path} ({first_line(error)}). {START_IT} "
                    "It must see that folder under the same path."
                ) from None

    def _answer_in(self, response: dict[str, Any]) -> dict[str, Any]:
        with suppress(LookupError, TypeError, ValueError):
            [choice] = response["choices"]
            tokens, logprobs = (
                list(map(int, choice["token_ids"])),
                list(map(float, choice["logprobs"]["token_logprobs"])),
            )
            if tokens and len(tokens) == len(logprobs):
                return {"tokens": tokens, "logprobs": logprobs}
        raise InputError(
            f"{self.setting}: its answer has no token ids with log-probabilities. Use vLLM 0.10.2 or later."
        )

    def _top_logprob(self, model: str, temperature: float) -> float:
        body = UNSHAPED | {"model": model, "prompt": [1, 2], "max_tokens": 1, "temperature": temperature, "logprobs": 1}
        return round(max(self._request("completions", body)["choices"][0]["logprobs"]["top_logprobs"][0].values()), 4)

    def _request(self, route: str, body: dict[str, Any] | None, patience: float | None = None) -> dict[str, Any]:
        """Returns the server's JSON. While it is away or failing, it is asked again for up to `patience` seconds."""
        import requests

        url = f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{route}"
        headers = {"Authorization": f"Bearer {secret}"} if (secret := os.environ.get(API_KEY)) else {}
        deadline = time.monotonic() + (PATIENCE_S if patience is None else patience)
        while True:
            try:
                response = requests.request(
                    "POST" if body else "GET", url, json=body, headers=headers, timeout=REQUEST_S, allow_redirects=False
                )
                cause = f"status {response.status_code}, {quote(response.text, 300)}"
                if response.status_code == 200:
                    return {} if route.endswith("adapter") else dict(response.json())
                if response.status_code == 404 and body:
                    raise _NoSuchModel(cause)
                if response.status_code < 500 and response.status_code != 429:
                    raise InputError(f"{self.setting}: {url} refuses ({cause}). Check it; any key goes in {API_KEY}.")
                if route == "load_lora_adapter" and response.status_code == 500:
                    raise InputError(cause)
            except requests.RequestException as error:
                cause = type(error).__name__
            if self.should_stop():
                raise Stopped("Stopped while the sampler's server was away.")
            if time.monotonic() >= deadline:
                raise TruetuneError(
                    f"{self.setting}: {url} doesn't answer ({cause}). Start it, and run the command again."
                )
            time.sleep(PAUSE_S)


def _is_model(name: str, card: dict[str, Any]) -> bool:
    """Returns whether a server's model has this name or path. Two machines may keep one model in different places."""
    own = [str(card.get(entry) or "") for entry in ("root", "id")]
    cached = f"/models--{name.replace('/', '--')}/"
    kept = 2 if PurePosixPath(name).name == "model" else 1  # every run's output has that name
    return any(cached in each or PurePosixPath(each).parts[-kept:] == PurePosixPath(name).parts[-kept:] for each in own)


@dataclass(frozen=True)
class ServerSampler:
    """Each episode goes at its own pace. The server's own prefix cache keeps an episode's earlier turns."""

    server: VllmServer
    model: Callable[[], str | ServedAdapter]  # what is to answer now. Every worker calls it for each batch of prompts.
    journal: Journal = field(default_factory=Journal)

    def __call__(self, prompts: Sequence[Prompt], decoding: Decoding, workers: Group = ALONE) -> dict[int, Answer]:
        model, own = self.model(), range(workers.rank, len(prompts), workers.size)
        with ThreadPoolExecutor(MOST_AT_ONCE, "sampler") as threads:
            return dict(zip(own, threads.map(lambda n: self._answer(model, prompts[n], decoding), own), strict=True))

    def _answer(self, model: str | ServedAdapter, prompt: Prompt, decoding: Decoding) -> Answer:
        answer, name = Answer(), model if isinstance(model, str) else model.name
        while True:
            tokens, room = [*prompt.tokens, *answer.tokens], prompt.room - len(answer.tokens)
            try:
                turn = self.journal.get_or_make(
                    ["sample", name, prompt.key, tokens, room, decoding.temperature],
                    lambda: self.server.complete(model, tokens, room, key(prompt.key, room), decoding),  # noqa: B023
                )
            except TruetuneError as error:  # it travels with its answer, so that every worker raises it
                answer.episode.failure = error
                return answer
            answer.tokens.extend(turn["tokens"])
            answer.logprobs.extend(turn["logprobs"])
            if not (decoding.reply and answer.tokens[-1] in decoding.stops):
                return answer
            [more] = decoding.reply([(prompt, answer)])
            if more is None:
                return answer
            answer.read(more)
