"""OpenAI's routes. One thread answers the requests in turn, so no answer depends on another."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from truetune.cli.constraining import AnswerForm
from truetune.cli.serving.requests import MAX_BYTES, UNHEEDED, USUAL_TOKENS, Chat, Completion
from truetune.cli.serving.responder import Manner, Responder, Utterance
from truetune.data.randomness import key
from truetune.data.strict_json import RowError
from truetune.errors import InputError, first_line, quote
from truetune.model.sampling.constraints import grammar_of_schema

MOST_WAITING = 64  # requests, with the one that is being answered
ROUTES = "/v1/chat/completions, /v1/completions or /v1/models"
LOOPBACK = ("127.0.0.1", "localhost", "::1")
Piece = dict[str, Any] | Utterance | Exception


@dataclass
class _Job:
    """One request. Its `pieces` are each delta of a stream, and then the response or an error."""

    body: Chat | Completion
    pieces: asyncio.Queue[Piece] = field(default_factory=asyncio.Queue)
    prompt_tokens: int = 0
    is_unwanted: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Api:
    def __init__(self, responder: Responder, name: str, api_key: str | None) -> None:
        self.is_closing: Callable[[], bool] = bool  # once it is true, every unfinished request fails
        self._responder, self._name, self._key = responder, name, api_key
        self._thread, self._waiting = ThreadPoolExecutor(1, "answering"), 0
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/completions", partial(self._answer, Completion), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._answer, Chat), methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    def _admit(self, request: Request) -> None:
        if self._key:
            given = request.headers.get("authorization", "")
            if not secrets.compare_digest(given.encode(), f"Bearer {self._key}".encode()):
                raise HTTPException(401, "The key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        elif request.url.hostname not in LOOPBACK or "origin" in request.headers:  # a web page can reach loopback
            raise HTTPException(403, "With no key, only programs on this machine are answered, and no web page.")

    async def _models(self, request: Request) -> JSONResponse:
        self._admit(request)
        card = {"id": self._name, "object": "model", "created": 0, "owned_by": "truetune"}
        return JSONResponse(card if request.path_params else {"object": "list", "data": [card]})

    async def _answer(self, kind: type[Chat] | type[Completion], request: Request) -> JSONResponse | StreamingResponse:
        self._admit(request)
        job = _Job(await _body_of(kind, request))
        if self._waiting >= MOST_WAITING:
            raise HTTPException(429, f"{MOST_WAITING} requests are waiting. Try again later.", {"Retry-After": "1"})
        self._waiting += 1
        loop = asyncio.get_running_loop()

        def put(piece: Piece) -> None:
            loop.call_soon_threadsafe(job.pieces.put_nowait, piece)

        loop.run_in_executor(self._thread, self._work, job, put).add_done_callback(self._leave)
        while True:
            try:
                first = await asyncio.wait_for(job.pieces.get(), 1)
                break
            except TimeoutError:
                job.is_unwanted = await request.is_disconnected()
        if isinstance(first, Exception):
            raise _as_refusal(first)
        if job.body.stream:
            return StreamingResponse(self._events(job, first), media_type="text/event-stream")
        assert isinstance(first, Utterance)
        said = {"message": first.message} if kind is Chat else {"text": first.message["content"]}
        return JSONResponse(self._envelope(job, said | _ending(first)) | {"usage": _usage(job, first)})

    def _leave(self, _: object) -> None:
        self._waiting -= 1

    def _work(self, job: _Job, put: Callable[[Piece], None]) -> None:
        body = job.body

        def is_unwanted() -> bool:
            if self.is_closing():  # half an answer would look like one that ran out of tokens
                raise HTTPException(503, "The server is stopping. Send the request again when it is back.")
            return job.is_unwanted

        try:
            if isinstance(body, Chat):
                asked = self._responder.chat(body.messages, [] if body.tool_choice == "none" else body.tools)
            else:
                asked = self._responder.text(body.prompt if isinstance(body.prompt, str) else body.prompt[0])
            job.prompt_tokens = len(asked.tokens)
            tell = put if body.stream else None
            put(self._responder.respond(asked, self._manner(body), tell, is_unwanted))
        except Exception as error:  # it is this request's, and the next may be fine
            put(error)

    def _manner(self, body: Chat | Completion) -> Manner:
        most, constraint, is_one_call = body.max_tokens, None, False
        if isinstance(body, Chat):
            most, is_one_call = body.max_completion_tokens or most, body.parallel_tool_calls is False
            if (form := body.response_format) and form.type != "text":
                grammar = grammar_of_schema(form.json_schema.get("schema", {"type": "object"}))
                constraint = AnswerForm("response_format", grammar).held(self._responder.model.task).constraint
        draws = key("sample", secrets.randbits(64) if body.seed is None else body.seed)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        return Manner(
            most or USUAL_TOKENS, body.temperature or 0, body.top_p or 1, draws, stops, constraint, is_one_call
        )

    async def _events(self, job: _Job, piece: Piece) -> AsyncIterator[str]:
        def event(content: object) -> str:
            return f"data: {json.dumps(content)}\n\n"

        def chunk(delta: dict[str, Any], **more: Any) -> str:
            said = {"delta": delta} if isinstance(job.body, Chat) else {"text": delta.get("content", "")}
            return event(self._envelope(job, said | more))

        try:
            yield chunk({"role": "assistant"})
            while isinstance(piece, dict):
                yield chunk(piece)
                piece = await job.pieces.get()
            if isinstance(piece, Exception):
                yield event(_error(_as_refusal(piece)))
                return
            calls = [call | {"index": n} for n, call in enumerate(piece.message.get("tool_calls", ()))]
            yield chunk({"tool_calls": calls} if calls else {}, **_ending(piece))
            if job.body.stream_options and job.body.stream_options.include_usage:
                yield event(self._envelope(job, {}) | {"choices": [], "usage": _usage(job, piece)})
            yield "data: [DONE]\n\n"
        finally:
            job.is_unwanted = True

    def _envelope(self, job: _Job, choice: dict[str, Any]) -> dict[str, Any]:
        chat = "chat.completion.chunk" if job.body.stream else "chat.completion"
        about = {"id": job.id, "object": chat if isinstance(job.body, Chat) else "text_completion", "model": self._name}
        return about | {"created": int(time.time()), "choices": [{"index": 0, "finish_reason": None} | choice]}


async def _body_of(kind: type[Chat] | type[Completion], request: Request) -> Chat | Completion:
    content = bytearray()
    async for block in request.stream():
        content += block
        if len(content) > MAX_BYTES:
            raise HTTPException(413, f"The request is over {MAX_BYTES // 2**20} MiB. Send less, or smaller images.")
    try:
        return kind.model_validate_json(content)
    except ValidationError as errors:
        first = errors.errors()[0]
        is_unheeded = first["type"] == "extra_forbidden" or UNHEEDED.intersection(first["loc"][:1])
        problem = "This server doesn't support it. Leave it out" if is_unheeded else first["msg"]
        raise HTTPException(400, f"{quote(first['loc'][0]) if first['loc'] else 'The request'}: {problem}.") from None


def _ending(response: Utterance) -> dict[str, Any]:
    label = {} if response.probability is None else {"probability": response.probability}
    return {"finish_reason": response.finish_reason} | label


def _usage(job: _Job, response: Utterance) -> dict[str, int]:
    counts = {"prompt_tokens": job.prompt_tokens, "completion_tokens": response.tokens}
    return counts | {"total_tokens": sum(counts.values())}


def _as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    return HTTPException(400 if isinstance(error, InputError | RowError) else 500, first_line(error))


def _error(refusal: HTTPException) -> dict[str, Any]:
    message = f"There is no such route. Use {ROUTES}." if refusal.status_code == 404 else refusal.detail
    kind = "server_error" if refusal.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind}}


async def _refusal(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    return JSONResponse(_error(error), error.status_code, error.headers)
