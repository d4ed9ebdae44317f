"""Answers the requests to a logged model. MLflow keeps a copy of this file with each, so it imports nothing of ours."""

import time
import uuid
from typing import Any

import mlflow.transformers
import numpy as np

OURS = ("max_tokens", "return_full_text")  # the params that MLflow's own wrapper doesn't get


class TextOrChat:
    """Continues a text as MLflow's text-generation task does, or answers `messages` as its chat task does."""

    def __init__(self, path: str, model_config: Any) -> None:
        self._texts = mlflow.transformers._load_pyfunc(path, model_config)

    def get_raw_model(self) -> Any:
        return self._texts.pipeline

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        given = params or {}
        settings = {name: value for name, value in given.items() if name not in OURS}
        settings |= {"max_new_tokens": given["max_tokens"]} if given.get("max_tokens") else {}
        data = _plain(data)
        if isinstance(data, list) and data and all(isinstance(each, dict) for each in data):
            if "role" in data[0]:
                return self._chat({"messages": data}, settings)
            if "messages" in data[0]:
                answers = [self._chat(each, dict(settings)) for each in data]
                return answers if answers[1:] else answers[0]
        if isinstance(data, dict) and "messages" in data:
            return self._chat(data, settings)
        data = _only(data)
        texts = [data] if isinstance(data, str) else data
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise mlflow.MlflowException.invalid_parameter_value(
                'Send a text, a list of texts, or {"messages": [...]}.'
            )
        if given.get("return_full_text", True):
            return self._texts.predict(data, settings)
        return [self._texts.pipeline(text, return_full_text=False, **settings)[0]["generated_text"] for text in texts]

    def _chat(self, request: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        model, tokenizer = self._texts.pipeline.model, self._texts.pipeline.tokenizer
        if not tokenizer.chat_template:
            raise mlflow.MlflowException.invalid_parameter_value("This model has no chat template. Send it a text.")
        # In Python, a chat request holds its own settings.
        settings |= {"max_new_tokens": request["max_tokens"]} if request.get("max_tokens") else {}
        settings |= {name: request[name] for name in ("temperature", "top_p") if name in request}
        temperature = settings.get("temperature", 1)
        settings["do_sample"] = bool(temperature) and (settings.get("do_sample", False) or temperature != 1)
        options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(request["messages"], request.get("tools"), **options).to(model.device)
        asked = inputs["input_ids"].shape[1]
        stop = request.get("stop") or []
        if stops := [stop] if isinstance(stop, str) else stop:
            settings |= {"stop_strings": stops, "tokenizer": tokenizer}
        tokens = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **settings)[
            0, asked:
        ].tolist()
        has_stopped = tokens[-1] in np.atleast_1d(model.generation_config.eos_token_id)
        content = tokenizer.decode(tokens[: len(tokens) - has_stopped])
        if ends := [content.index(each) for each in stops if each in content]:
            content, has_stopped = content[: min(ends)], True
        message = {"role": "assistant", "content": content}
        return {
            "id": uuid.uuid4().hex,
            "object": "chat.completion",
            "created": int(time.time()),
            "choices": [{"index": 0, "message": message, "finish_reason": "stop" if has_stopped else "length"}],
            "usage": {"prompt_tokens": asked, "completion_tokens": len(tokens), "total_tokens": asked + len(tokens)},
        }


def _plain(data: Any) -> Any:
    """Returns a request as lists and dicts. MLflow's server makes arrays and tables of them."""
    if hasattr(data, "columns"):
        data = data.to_dict("records") if {"messages", "role"} & set(data.columns) else data.iloc[:, 0].tolist()
    if isinstance(data, dict):
        return {key: _plain(value) for key, value in data.items()}
    data = data.tolist() if hasattr(data, "tolist") else data
    return list(map(_plain, data)) if isinstance(data, list) else data


def _only(data: Any, is_row: bool = False) -> Any:
    """Takes the texts out of a table of one column, whatever it is called."""
    if isinstance(data, dict) and len(data) == 1:
        return _only(next(iter(data.values())), is_row)
    if isinstance(data, list):
        return data[0] if is_row and len(data) == 1 else [_only(row, is_row=True) for row in data]
    return data


def _load_pyfunc(path: str, model_config: Any = None) -> TextOrChat:
    return TextOrChat(path, model_config)
