"""How a trained model is to be asked. A run saves it in `model/` and `adapter/`, and every way of using one reads it.

The chat template and the stop tokens are beside it, in the files where transformers looks for them.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from truetune.data.prompt_form import PromptForm
from truetune.errors import refusing

PROMPTING = "prompting.json"


class Prompting(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    chat: bool  # whether a prompt is a user's message, which goes through the chat template
    plain_text: bool = False  # whether every row was a document, so that training showed no prompt at all
    pair_tokens: Literal["apart", "whole"] = "whole"  # under `apart`, a text prompt gets no BOS
    prompt_template: str | None = None  # how the rows' prompts were made, such as "{text}\nIntent:"
    literal_braces: list[str] = []  # what that has in braces, and yet is text in every prompt
    system: str | None = None  # the system prompt that most of the training conversations share
    tools: list[dict[str, Any]] | None = None  # and the tools
    varying: list[Literal["system", "tools"]] = []  # what most conversations have, but each its own
    replaces_template: bool = False  # whether the job named a chat template in place of the base's
    chat_template_kwargs: dict[str, Any] = {}
    content_as_parts: bool = False  # whether the chat template takes a message's content only as a list of parts
    date: str | None = None  # that the chat template took for today's, if it writes one
    new_tokens: list[str] = []
    stop_token: str | None = Field(default=None, exclude_if=lambda value: not value)  # that a reward model reads
    images: bool = Field(default=False, exclude_if=lambda value: not value)  # whether training showed it any

    @property
    def form(self) -> PromptForm | None:
        return PromptForm.of(self.prompt_template, self.literal_braces) if self.prompt_template else None

    @property
    def takes_bos(self) -> bool:
        """Whether a text prompt gets the BOS that the tokenizer puts before a text, if it puts any."""
        return self.pair_tokens == "whole"

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def prompting_in(folder: Path) -> Prompting | None:
    """Returns the prompting that is saved in a model's or an adapter's folder, if there is one."""
    if not (path := folder / PROMPTING).is_file():
        return None
    with refusing(f"{path}: can't be read", "Restore it, or upgrade Truetune.", OSError, ValidationError):
        return Prompting.model_validate_json(path.read_bytes())
