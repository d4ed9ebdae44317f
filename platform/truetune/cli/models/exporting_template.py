"""`truetune export --chat-template`: writes the template with which vLLM asks a model as it was trained."""

import shlex
from contextlib import ExitStack

from truetune.data.tokenize.chat_template import ChatTemplate
from truetune.data.tokenize.loading import load_tokenizer
from truetune.data.tokenize.served_template import as_one_template, served_templates, text_bos
from truetune.errors import InputError, refusing_model
from truetune.preflight.candidates import saved_prompting
from truetune.preflight.named_models import find_named
from truetune.storage.location import locate
from truetune.storage.outputs import Output, check_places, drafting


def export_template(model: str, file: str, overwrite: bool, trust_remote_code: bool) -> None:
    output = Output("--chat-template", locate(file), overwrite)
    check_places([output], {})
    with ExitStack() as copies:
        files = find_named(model, trust_remote_code, copies)
        if files.head:
            raise InputError(
                f"MODEL: {model} is a classifier or a reward model, so it can't chat. Use `truetune serve`."
            )
        with refusing_model(f"MODEL: {model}", f"MODEL: {model} can't be loaded", "Name another."):
            tokenizer = load_tokenizer(files)
        prompting = saved_prompting(model, files)
    if not (templates := served_templates(ChatTemplate.of(tokenizer), prompting, text_bos(tokenizer, prompting))):
        raise InputError(f"MODEL: {model} has no chat template, and no run made it. Send it text at /v1/completions.")
    with drafting([output]) as [draft]:
        draft.write_bytes(as_one_template(templates).encode())
    flags = f"--chat-template {shlex.quote(str(output.path))} --override-generation-config.temperature=0"
    print(f"Give `vllm serve` these flags: {flags}")
