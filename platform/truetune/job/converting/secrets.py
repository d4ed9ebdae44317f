"""Keeps a config's secrets out of the job, the import script and the report. A key's name can't tell what is one."""

import re
from typing import Any

from truetune.errors import quote
from truetune.job.other_names import SAME
from truetune.storage.uris import HIDDEN, SCHEME, split_uri

# Settings that are known to hold a choice or a size, besides those in SAME.
_HARMLESS = {"optim", "optimizer", "template", "chat_template", "type", "split", "val_size", "val_set_size"}
_HARMLESS |= {"validation on", "quantization_method", "train_on_eos", "loss_type", "reward_funcs"}
_TEMPLATE_ARGUMENTS = ("reasoning_effort", "thinking_budget", "date_string", "model_identity")
_TOO_SMALL_FOR_A_SECRET = re.compile(r"true|false|-?\d{1,3}|-?\d?\.\d{1,5}|\d(\.\d)?e-\d\d?", re.IGNORECASE)
# A value that is one URI, whose password may hold a space; or a URI in a text, with a login or an option.
_URI = re.compile(rf"^{SCHEME}://[^\n/]*:[^\n]*@\S*$|(?<![\w+.-]){SCHEME}://(?=\S*[@=?#])\S*")


def without_uri_credentials(value: Any, where: str, changed: list[str]) -> Any:
    """Returns a config's value with only the safe parts of its URIs, at any depth. `changed` gains the keys."""
    if isinstance(value, dict):
        names = {key: without_uri_credentials(key, where, []) for key in value}
        return {
            names[key]: without_uri_credentials(item, f"{where}.{names[key]}".lstrip("."), changed)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [without_uri_credentials(item, f"{where}.{number}", changed) for number, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    public = _URI.sub(lambda found: split_uri(found[0]).public, value)
    if public != value:
        changed.append(where)
    return public


def shown(name: str, value: Any) -> str:
    """Returns a setting's value for the report if it is known to be no secret, and else stars."""
    is_harmless = name in SAME or name.rpartition(".")[2] in _HARMLESS
    return described(value) if is_harmless or _is_small(value) else HIDDEN


def described(value: Any) -> str:
    """Returns the value of a setting that holds no secret. A list or a section may, so only its kind is told."""
    if isinstance(value, dict | list):
        return "a section" if isinstance(value, dict) else "a list"
    return HIDDEN if re.search(r":.*@|[?&;].*=|^\*+$", str(value)) else quote(value)


def is_template_argument(name: str, value: Any) -> bool:
    """Returns whether an entry of chat_template_kwargs is known to be a setting, since it could be anything."""
    return _is_small(value) or (name in _TEMPLATE_ARGUMENTS and isinstance(value, str))


def _is_small(value: Any) -> bool:
    return _TOO_SMALL_FOR_A_SECRET.fullmatch(str(value)) is not None
