"""Answers the requests to a logged model. MLflow keeps a copy of this file with each, and of those that it imports.

`serving_files.py` lists those modules, and writes the templates and the stop tokens that it goes by.
"""

import json
import time
import uuid
from pathlib import Path
from typing import Any

import jinja2
import mlflow.transformers
import torch
from transformers import GenerationConfig

from truetune.data.images.pixels import decode, from_data_url
from truetune.data.images.processor import load_processor
from truetune.data.strict_json import RowError
from truetune.evaluation.scoring.call_syntax import CallSyntax
from truetune.evaluation.scoring.messages import as_message, in_openai_form

refusal = mlflow.MlflowException.invalid_parameter_value
DEFAULTS = {"max_new_tokens": 256, "do_sample": False, "temperature": 1.0, "top_p": 1.0, "return_full_text": True}


class ServedModel:
    """Continues a text, or answers `messages` in OpenAI's form, with the prompt's tokens as training had them."""

    def __init__(self, path: str, model_config: dict[str, Any] | None) -> None:
        self._defaults = DEFAULTS | (model_config or {})
        self._settings = json.loads(Path(path, "serving.json").read_bytes())
        self._pipeline = mlflow.transformers._load_pyfunc(path).pipeline
        self._model, self._tokenizer = self._pipeline.model, self._pipeline.tokenizer
        if self._model.device.type == "cpu":  # as evaluation computes there; 16 bits can change the likeliest token
            self._model.float()
        self._processor = load_processor(Path(path, "model")) if self._settings["images"] else None
        self._stops = self._settings["stops"]
        # In place of the folder's, from which `generate` would take a penalty or a way of sampling.
        self._model.generation_config = GenerationConfig(eos_token_id=self._stops, pad_token_id=self._stops[0])

    def get_raw_model(self) -> Any:
        return self._pipeline

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        request, params = _plain(data), self._defaults | (params or {})
        if isinstance(request, dict) and "messages" in request:
            if self._settings["head"]:
                return self._judge_chat(request["messages"], request.get("tools"))
            return self._chat(params | {name: value for name, value in request.items() if value is not None})
        texts = [request] if isinstance(request, str) else request
        if not (isinstance(texts, list) and all(isinstance(text, str) and text for text in texts)):
            raise refusal('Send a text, a list of texts, or {"messages": [...]}, as JSON. A text can\'t be empty.')
        return [self._continue(text, params) for text in texts]

    def _continue(self, text: str, params: dict[str, Any]) -> Any:
        messages = [{"role": "user", "content": text}]
        if params.get("raw"):
            written = self._settings["bos"] + text
        elif self._settings["chat"]:
            written = self._render_chat(messages, None)
        else:
            written = self._render(self._settings["text_template"], messages)
        if self._settings["head"]:  # a reward model takes a text for a prompt with its answer
            stop = self._settings["stop_token"]
            return self._judge(self._settings["bos"] + text + stop if stop else written)
        prompt = self._encode(written)
        answer, _ = self._generate(prompt, params, params["do_sample"])
        # Decoded alone, an answer may lose the space that it opens with.
        continuation = self._decode(prompt + answer)[len(self._decode(prompt)) :]
        return text + continuation if params["return_full_text"] else continuation

    def _judge_chat(self, messages: Any, tools: Any) -> dict[str, Any]:
        """Returns a classifier's label for a chat, or a reward model's score of its last message."""
        if not (stop := self._settings["stop_token"]):
            return self._judge(self._render_chat(messages, tools))
        last = messages[-1] if messages and isinstance(messages, list) else None
        if not (isinstance(last, dict) and last.get("role") == "assistant" and isinstance(last.get("content"), str)):
            raise refusal("messages: end them with the assistant's answer that is to be scored.")
        if not self._settings["chat"]:
            return self._judge(self._render_chat(messages[:-1], tools) + last["content"] + stop)
        return self._judge(self._render_chat(messages, tools, add_generation_prompt=False).rpartition(stop)[0] + stop)

    @torch.no_grad()
    def _judge(self, text: str) -> dict[str, Any]:
        outputs = self._model(torch.tensor([self._encode(text)], device=self._model.device)).logits[0].float()
        if len(outputs) == 1:
            return {"score": outputs.item()}
        return {
            "label": self._model.config.id2label[outputs.argmax().item()],
            "score": outputs.softmax(-1).max().item(),
        }

    def _chat(self, request: dict[str, Any]) -> dict[str, Any]:
        prompt, seen = self._with_images(
            self._render_chat(request["messages"], request.get("tools")), request["messages"]
        )
        stop = request.get("stop") or []
        stop_texts = [stop] if isinstance(stop, str) else stop
        samples = request["do_sample"] or request["temperature"] != 1
        answer, has_stopped = self._generate(prompt, request, samples, stop_texts, seen)
        content, written = self._decode(answer), len(answer) + has_stopped
        if ends := [content.index(each) for each in stop_texts if each in content]:
            content, has_stopped = content[: min(ends)], True
        message, reason = {"role": "assistant", "content": content}, "stop" if has_stopped else "length"
        tools = self._settings["tools"] if request.get("tools") is None else request["tools"]
        if tools and self._settings["calls"] and has_stopped:
            schemas = {each["function"]["name"]: each["function"].get("parameters") for each in tools}
            read = in_openai_form(as_message(content, CallSyntax.from_json(self._settings["calls"]), schemas), content)
            if "tool_calls" in read:
                message, reason = read, "tool_calls"
        return {
            "id": uuid.uuid4().hex,
            "object": "chat.completion",
            "created": int(time.time()),
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": written,
                "total_tokens": len(prompt) + written,
            },
        }

    def _with_images(self, text: str, messages: list[dict[str, Any]]) -> tuple[list[int], dict[str, Any]]:
        """Returns the tokens of a rendered chat, and what else the model takes for the messages' images."""
        parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
        if not (sources := [part.get("image_url") for part in parts if _is_image(part)]):
            return self._encode(text), {}
        if not self._processor:
            raise refusal("messages: this model wasn't trained on images. Leave them out.")
        urls = [str(each.get("url") if isinstance(each, dict) else each) for each in sources]
        try:
            images = [decode(from_data_url(url), "in the request") for url in urls]
        except RowError as error:
            raise refusal(f"messages: {error}") from None
        inputs = self._processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=False)
        seen = inputs.to(self._model.device, self._model.dtype)
        return seen.pop("input_ids")[0].tolist(), {name: seen[name] for name in seen if name != "attention_mask"}

    def _render_chat(self, messages: Any, tools: Any, **options: Any) -> str:
        """Returns a chat's prompt. With `tools` None it has the tools that training shared, and with [] it has none."""
        if not (templates := self._settings["chat_templates"]):
            raise refusal("This model has no chat template. Send it a text.")
        if not (messages and isinstance(messages, list) and all(isinstance(x, dict) and "role" in x for x in messages)):
            raise refusal("messages: make it a list of objects with a role and a content.")
        source = templates["tool_use" if tools and "tool_use" in templates else "default"]
        messages = [_in_dialect(message, self._settings["dialect"] or {}) for message in messages]
        return self._render(source, messages, tools=tools or None, no_tools=tools == [], **options)

    def _render(self, source: str, messages: list[dict[str, Any]], **variables: Any) -> str:
        options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
        try:
            return self._tokenizer.apply_chat_template(messages, **options | variables)
        except jinja2.TemplateError as error:
            raise refusal(f"messages: the chat template fails on them ({error}). Change them.") from None

    def _encode(self, text: str) -> list[int]:
        if not (tokens := self._tokenizer.encode(text, add_special_tokens=False)):
            raise refusal("messages: none of them is a prompt. Add a user's message.")
        return tokens

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _generate(
        self,
        prompt: list[int],
        params: dict[str, Any],
        samples: bool,
        stop_texts: list[str] | None = None,
        seen: dict[str, Any] | None = None,
    ) -> tuple[list[int], bool]:
        """Returns the answer's tokens without its stop token, and whether it had one."""
        options = {"max_new_tokens": params.get("max_tokens") or params["max_new_tokens"]} | (seen or {})
        if samples and params["temperature"]:
            options |= {"do_sample": True, "temperature": float(params["temperature"])}
            options |= {"top_p": params["top_p"], "top_k": 0}
        if stop_texts:
            options |= {"stop_strings": stop_texts, "tokenizer": self._tokenizer}
        tokens = torch.tensor([prompt], device=self._model.device)
        answer = self._model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :]
        has_stopped = answer[-1].item() in self._stops
        return (answer[:-1] if has_stopped else answer).tolist(), has_stopped


def _in_dialect(given: dict[str, Any], dialect: dict[str, Any]) -> dict[str, Any]:
    """Converts an OpenAI message to the form that the template got in training. `dialect` has a `Dialect`'s fields."""
    message = {key: value for key, value in given.items() if value is not None and value != []}
    message.setdefault("content", "")
    text, reasoning, key = message["content"], message.get("reasoning_content"), dialect.get("reasoning_key")
    if dialect.get("has_parts") and text and isinstance(text, str):
        message["content"] = [{"type": "text", "text": text}]
    if isinstance(text, list):
        message["content"] = [{"type": "image"} if _is_image(part) else part for part in text]
    if reasoning and key == "content":
        message["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
    elif reasoning and key:
        message[key] = reasoning
    if calls := message.get("tool_calls"):
        message["content"] = message["content"] or dialect.get("no_content", "")
        message["tool_calls"] = [_call(call, dialect.get("arguments_as_text", False)) for call in calls]
    return message


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _call(call: dict[str, Any], arguments_as_text: bool) -> dict[str, Any]:
    try:
        arguments = call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (LookupError, TypeError, AttributeError, ValueError):
        raise refusal("messages: give each tool call a function, whose arguments are a JSON object.") from None
    written = json.dumps(arguments, ensure_ascii=False) if arguments_as_text else arguments
    return {"type": "function"} | call | {"function": call["function"] | {"arguments": written}}


def _plain(data: Any) -> Any:
    """Returns a request as lists and dicts. MLflow's server makes arrays of them."""
    if isinstance(data, dict):
        return {key: _plain(value) for key, value in data.items()}
    data = data.tolist() if hasattr(data, "tolist") else data
    return list(map(_plain, data)) if isinstance(data, list) else data


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> ServedModel:
    return ServedModel(path, model_config)
