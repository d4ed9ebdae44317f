"""Asks a judge at an OpenAI-compatible server, and asks again after a fault that may pass."""

import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
from requests.adapters import HTTPAdapter

from truetune.errors import InputError, first_line, quote
from truetune.evaluation.scoring.attempt import Score, ScorerError
from truetune.evaluation.scoring.judge.messages import Case, messages_for
from truetune.evaluation.scoring.judge.throttle import POLL_S, Throttle
from truetune.evaluation.scoring.judge.verdicts import UnreadableReply, read_verdict
from truetune.evaluation.scoring.place import RAISE_THE_LIMIT, Place
from truetune.storage.loopback import is_loopback
from truetune.storage.retries import jittered

T = TypeVar("T")
KEY, OPENAI_KEY = "TRUETUNE_JUDGE_API_KEY", "OPENAI_API_KEY"
FIRST_PAUSE_S, LONGEST_PAUSE_S, LONGEST_RETRY_AFTER_S = 0.5, 8.0, 300.0
MAX_RESPONSE_BYTES = 2**23
RETRY_TEMPERATURE = 0.5  # after an unreadable verdict, which temperature 0 would only repeat

REPLY = (
    'Reply with one JSON object and nothing else. Its "reason" is a sentence or two. Its "score" is a number from 0 '
    "(worst) to 1 (best), whatever scale the rubric uses."
)
# The scores are listed because servers' grammars don't enforce a number's bounds.
VERDICT = {
    "reason": {"type": "string", "maxLength": 600},
    "score": {"type": "number", "enum": [n / 20 for n in range(21)]},
}
SCHEMA = {"type": "object", "properties": VERDICT, "required": list(VERDICT), "additionalProperties": False}
FORMATS: list[dict[str, Any]] = [  # a server gets the first that it doesn't refuse
    {"response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": SCHEMA}}},
    {"response_format": {"type": "json_object"}},
    {},
]


@dataclass(frozen=True)
class Kind:
    """A kind of fault: what mends it, and how many tries may end in it."""

    fix: str
    tries: float = 1
    blames_the_judge: bool = False  # whether a run may then go on with another model or rubric


BUSY = Kind(f"Check your quota, or in a job lower scoring.concurrency. {RAISE_THE_LIMIT}", float("inf"))
DOWN = Kind("Check that the server is up, and its address, scoring.judge.url or --judge-url.", 6)
SLOW = Kind(f"In a job, lower scoring.concurrency. {RAISE_THE_LIMIT}", 2)
NO_VERDICT = Kind("Have the rubric ask for a score from 0 to 1, or name an abler model.", 3, blames_the_judge=True)
NO_ENTRY = Kind(f"Set {KEY} to a key that the server takes. {OPENAI_KEY} goes only to OpenAI and to this machine.")
MOVED = Kind("No redirect is followed, so give the final address as scoring.judge.url or --judge-url.")
REFUSED = Kind("Check the judge's URL and model, and that the row fits its context.", blames_the_judge=True)


class Fault(Exception):
    """One try failed. The text follows the server's name."""

    def __init__(self, text: str, kind: Kind, retry_after: float = 0) -> None:
        super().__init__(text)
        self.kind = kind
        self.retry_after = retry_after  # the seconds that the server asked us to wait


@dataclass(frozen=True)
class Response:
    status: int
    retry_after: float  # seconds
    text: str


def endpoint_of(url: str) -> str:
    """Returns the address of chat completions. A URL whose path names no version, such as /v1, gets that one."""
    url = url.rstrip("/")
    if url.endswith("/chat/completions"):
        return url
    return f"{url}/chat/completions" if re.search(r"/v\d", urlsplit(url).path) else f"{url}/v1/chat/completions"


def key_for(url: str) -> str | None:
    """Returns the environment's key for this server. OpenAI's is never for a third party."""
    takes_openais = urlsplit(url)[:2] == ("https", "api.openai.com") or is_loopback(url)
    for name in [KEY, OPENAI_KEY] if takes_openais else [KEY]:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name}: holds a line break or a character that no key has. Set it to the key alone.")
            return key
    return None


class ServerJudge:
    """A judge at an OpenAI-compatible server, which threads may share.

    Its pickle carries the command's API key to the workers. Its repr doesn't show the key.
    """

    def __init__(self, url: str, model: str, rubric: str, key: str | None = None) -> None:
        self._url = endpoint_of(url)
        self._model = model
        self._rubric = rubric
        self._key = key or key_for(url)
        self.pin = hashlib.sha256(json.dumps(["server", model, rubric]).encode()).hexdigest()
        self._format = 0  # the index in FORMATS that the server last took
        self._takes_temperature = True
        self._answered_at = 0.0  # when the server last gave any thread a verdict
        self._throttle = Throttle()
        self._session = requests.Session()
        self._session.trust_env = not is_loopback(url)  # a proxy mustn't see what is meant for this machine
        self._session.mount(self._url, HTTPAdapter(pool_maxsize=1024))

    def __reduce__(self) -> tuple[Any, ...]:
        return ServerJudge, (self._url, self._model, self._rubric, self._key)

    def ask(self, case: Case, what: str, place: Place) -> Score:
        """Returns the verdict. `what` opens the message of a lasting failure.

        A fault that may pass gets a second try, and more until the server has given no verdict for the time limit.
        """
        began = time.monotonic()
        backoff = tenacity.wait_exponential(multiplier=FIRST_PAUSE_S, max=LONGEST_PAUSE_S)
        faults: list[Fault] = []  # one for each try so far

        def count(kind: Kind) -> int:
            return sum(fault.kind == kind for fault in faults)

        def try_once() -> Score:
            try:
                return self._try(case, RETRY_TEMPERATURE if count(NO_VERDICT) else 0, place)
            except Fault as fault:
                faults.append(fault)
                raise

        def should_give_up(state: tenacity.RetryCallState) -> bool:
            last = faults[-1]
            without_verdict_s = time.monotonic() + state.upcoming_sleep - max(began, self._answered_at)
            is_late = len(faults) > 1 and without_verdict_s > place.settings.timeout_seconds
            return count(last.kind) >= last.kind.tries or is_late or last.retry_after > LONGEST_RETRY_AFTER_S

        def pause(seconds: float) -> None:
            _wait(Future(), seconds, place)  # unlike time.sleep, it ends once the score is no longer wanted

        with_retries = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Fault),
            wait=lambda state: faults[-1].retry_after + jittered(backoff(state)),
            stop=should_give_up,
            sleep=pause,
            reraise=True,
        )
        try:
            return with_retries(try_once)
        except Fault as fault:
            tries = f", at the last of {len(faults)} tries" if len(faults) > 1 else ""
            message = f"{what} got no score: {self._url} {fault}{tries}. {fault.kind.fix}"
            raise ScorerError(message, self.pin if fault.kind.blames_the_judge else None) from None

    def _try(self, case: Case, temperature: float, place: Place) -> Score:
        """Asks for the verdict once. Raises Fault if there is none."""
        request = {"model": self._model, "messages": messages_for(self._rubric, REPLY, case)}
        response = self._negotiate(request, temperature, place)
        if response.status != 200:
            raise _fault_of(response)
        reply = _reply_in(response.text)
        try:
            score = read_verdict(reply, case["answer"])
        except UnreadableReply as cause:
            raise Fault(f"replied {quote(reply, 200)}, which {cause}", NO_VERDICT) from None
        self._answered_at = time.monotonic()
        return score

    def _negotiate(self, request: dict[str, Any], temperature: float, place: Place) -> Response:
        """Sends the request with the options that the server takes, which it finds out by the server's refusals."""
        number, takes_temperature = self._format, self._takes_temperature
        while True:
            options = FORMATS[number] | ({"temperature": temperature} if takes_temperature else {})
            response = self._post(request | options, place)
            names_format = re.search("response_format|json_schema|grammar", response.text)
            if not (response.status in (400, 422) or (response.status in (500, 501) and names_format)):
                break
            if takes_temperature and "temperature" in response.text and not names_format:  # as reasoning models do
                takes_temperature = False
            elif FORMATS[number]:
                number += 1
            else:
                break
        if response.status == 200:
            self._format, self._takes_temperature = number, takes_temperature
        return response

    def _post(self, body: dict[str, Any], place: Place) -> Response:
        seconds = place.settings.timeout_seconds
        try:
            with self._throttle.turn(place):
                place.raise_if_given_up()
                sent = _in_background(lambda: self._send(body, seconds))
                if not _wait(sent, seconds, place) or isinstance(sent.exception(), requests.Timeout):
                    raise TimeoutError
                return sent.result()
        except TimeoutError:
            raise Fault(f"took over {seconds:g} s", SLOW) from None
        except (OSError, ValueError) as error:  # the errors of requests are among these
            raise Fault(f"gave no answer ({self._without_key(first_line(_root_of(error)))})", DOWN) from None

    def _send(self, body: dict[str, Any], seconds: float) -> Response:
        options: dict[str, Any] = {"auth": self._authorise, "timeout": seconds, "allow_redirects": False}
        with self._session.post(self._url, json=body, stream=True, **options) as response:
            content = bytearray()
            for piece in response.iter_content(2**16):
                content += piece
                if len(content) > MAX_RESPONSE_BYTES:
                    raise Fault("sent over 8 MiB", REFUSED)
        text = self._without_key(content.decode(errors="replace"))
        return Response(response.status_code, _seconds(response.headers.get("Retry-After", "")), text)

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Adds the key. Given as `auth`, it also keeps requests from sending a login out of ~/.netrc."""
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _without_key(self, text: str) -> str:
        """Returns the text with stars for the API key. A short key, such as "x", is no secret, and is left."""
        return text.replace(self._key, "***") if self._key and len(self._key) >= 8 else text


def _fault_of(response: Response) -> Fault:
    status = response.status
    if status in (401, 403):  # its text may quote a part of the key
        return Fault(f"answered HTTP {status}", NO_ENTRY)
    if 300 <= status < 400:
        return Fault(f"answered HTTP {status}", MOVED)
    said = response.text.strip()
    with suppress(ValueError, LookupError, TypeError):
        said = json.loads(said)["error"]["message"]
    wait_of = f" and asked for a wait of {response.retry_after:.0f} s" if response.retry_after >= 1 else ""
    if status == 500 and str(said).startswith("Failed to parse"):  # llama-server, of what its model wrote
        kind = NO_VERDICT
    elif status == 429:
        kind = BUSY
    elif status >= 500 or status in (408, 409):
        kind = DOWN
    else:
        kind = REFUSED
    return Fault(f"answered HTTP {status} ({quote(said, 300)}){wait_of}", kind, response.retry_after)


def _reply_in(completion: str) -> str:
    """Returns the text of a chat completion."""
    try:
        choice = json.loads(completion)["choices"][0]
        content = choice["message"].get("content") or ""
        reply = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Fault(f"sent {quote(completion, 200)}, which is no chat completion", DOWN) from None
    if choice.get("finish_reason") == "length":  # "0.8" may have been cut to "0"
        raise Fault(f"replied {quote(reply, 200)}, and was cut off by its limit on tokens", NO_VERDICT)
    return reply


def _seconds(retry_after: str) -> float:
    """Reads a Retry-After header, which holds seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0


def _root_of(error: BaseException) -> BaseException:
    """Returns the system's own error, such as "Connection refused", which requests wraps several times."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Starts the work on a thread that the process won't wait for at its exit, as it would for an executor's."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="judge", daemon=True).start()
    return future


def _wait(future: Future[Any], seconds: float, place: Place) -> bool:
    """Returns whether the future ends within so many seconds. Raises as soon as the score is no longer wanted."""
    deadline = time.monotonic() + seconds
    while not future.done() and (left := deadline - time.monotonic()) > 0:
        place.raise_if_given_up()
        wait([future], min(left, POLL_S))
    return future.done()
