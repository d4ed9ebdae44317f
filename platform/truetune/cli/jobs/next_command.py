"""The `truetune generate` command that a finished run suggests."""

import shlex
from contextlib import suppress

from truetune.data.strict_json import RowError
from truetune.errors import StorageError, printable
from truetune.preflight.prompting import sample_conversation, settings_of
from truetune.runs.record import RunRecord
from truetune.runs.verification import recorded_job
from truetune.storage.location import locate

LONGEST_QUESTION = 300  # characters


def generate_command(output: str, record: RunRecord) -> str:
    """Returns a command line that asks the model as it was trained."""
    prompting = record.prompting
    needs_fields = prompting.form and prompting.form.fields and not prompting.form.takes_one_text
    arguments = [str(prompting.prompt_template) if needs_fields else "Your prompt"]
    if prompting.varying:
        flags = {"system": ["--system", "Your system prompt"], "tools": ["--tools", "your-tools.json"]}
        arguments = _like_a_row(record, arguments[0]) or [*arguments, *(x for n in prompting.varying for x in flags[n])]
    arguments += ["--image", "your-image.png"] if prompting.images else []
    arguments += ["--answer", "An answer to score"] if record.job.reward_model else []
    return " ".join(map(_quoted, ["truetune", "generate", output, *arguments]))


def _like_a_row(record: RunRecord, stand_in: str) -> list[str] | None:
    """Returns the arguments that ask a row's question with its own tools and system prompt, if the data is there."""
    splits = recorded_job(record).data.splits
    for pin in [*splits.get("val", {}).values(), *splits["train"].values()]:
        with suppress(OSError, RowError, StorageError):
            chat = sample_conversation(locate(pin.path), record.prompting)
            if chat and all(settings_of(chat)[name] for name in record.prompting.varying):
                question = next((each["content"] for each in chat.messages if each["role"] == "user"), "")
                is_usable = 0 < len(question) <= LONGEST_QUESTION and not question.startswith("-")
                return [question if is_usable else stand_in, "--like", pin.path]
    return None


def _quoted(argument: str) -> str:
    """Quotes for a shell, on one line and with no control code."""
    if argument.isprintable():
        return shlex.quote(argument)
    return "$'" + printable(argument.replace("\\", "\\\\").replace("'", "\\'")) + "'"
