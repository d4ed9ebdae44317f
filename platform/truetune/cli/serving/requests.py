"""The bodies of OpenAI's requests. A field that would change the answer, and isn't heeded, is refused by its name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_BYTES = 16 * 2**20  # of a request
MAX_TOKENS, USUAL_TOKENS = 16_384, 1024  # of an answer
# These are taken only with the value that changes nothing, which some clients always send.
UNHEEDED = {"n", "frequency_penalty", "presence_penalty", "logprobs", "logit_bias", "echo", "store"}
Tokens = Annotated[int | None, Field(ge=1, le=MAX_TOKENS)]
StopText = Annotated[str, Field(min_length=1, max_length=200)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(Body):
    include_usage: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class Request(Body):
    model: str = ""  # there is only one
    max_tokens: Tokens = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    n: Literal[1] | None = None
    frequency_penalty: float | None = Field(default=None, ge=0, le=0)
    presence_penalty: float | None = Field(default=None, ge=0, le=0)
    logprobs: Literal[False] | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] | None = None


class Completion(Request):
    prompt: Annotated[str, Field(min_length=1)] | tuple[Annotated[str, Field(min_length=1)]]
    echo: Literal[False] | None = None


class Chat(Request):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: Tokens = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    store: Literal[False] | None = None
    metadata: dict[str, Any] | None = None
