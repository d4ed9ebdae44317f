"""Tiny runs that were each prompted in a way of their own, with the tokens that training gave a prompt."""

import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, GenerationConfig

from tests import chat_shapes, plain, sessions, tiny
from tests.chat_shapes import assistant, user
from tests.finished import read_json

EB39E1E = Path(__file__).with_name("compatibility") / "releases" / "0.3.0-eb39e1e"
KINDS = ("pairs", "apart", "tools", "dated")
TEXT = "the red cat"
TEMPLATE = 'Say {"in": "é"} \\boxed{it} {{ 1 }}: {text}\nA:'  # only {text} is a field
SYSTEM = 'Be "brief" {{ 7 * 7 }} {% x %} ``` \\n é\r\n"""'
HEIGHT = {"type": "object", "properties": {"height": {"type": "integer"}}, "required": ["height"]}
TOOLS = [
    {"type": "function", "function": {"name": "fly", "description": "Flies é <up>.", "parameters": HEIGHT}},
    {"type": "function", "function": {"name": "sit", "description": "Sits.", "parameters": {"type": "object"}}},
]
DECODING = '{"eos_token_id": 0, "do_sample": true, "temperature": 5, "repetition_penalty": 0.05, "num_beams": 2}'
DATED_PARTS = """{{- bos_token + strftime_now('%d %b %Y') + (date_string if date_string is defined else '') }}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content[0].text + '<|im_end|>' }}{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""


@dataclass
class Prompted:
    folder: Path
    prompt: list[int]  # training's tokens for TEXT

    def answer(self, count, prompt=None):
        """Returns what plain greedy decoding gives."""
        model = self.folder / "model"
        stops = read_json(model / "generation_config.json")["eos_token_id"]
        stops = stops if isinstance(stops, list) else [stops]
        (loaded := plain.load(model)).generation_config = GenerationConfig()
        tokens = plain.generate(loaded, prompt or self.prompt, count, stops)
        return AutoTokenizer.from_pretrained(model).decode([token for token in tokens if token not in stops])


def save_base(folder, template=chat_shapes.CHATML, **settings):
    """A base whose tokenizer puts a text between BOS and EOS, and whose generation config is far from greedy."""
    tokenizer = chat_shapes.tokenizer(template)
    around = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"<s> $A {tiny.EOS}", special_tokens=around)
    tokenizer.save_pretrained(tiny.save_model(folder, vocab_size=340, **settings))
    (folder / "generation_config.json").write_text(DECODING)
    return folder


def train(folder, base, rows, *overrides, **sections):
    """Finishes a run. The first of the rows asks TEXT."""
    job = tiny.write_job(folder, base, rows, output=str(folder / "run"), **sections)
    first = sessions.examples(sessions.plan(job, *overrides))[0]
    prompt = first.tokens[: first.supervised.argmax()].tolist()
    return Prompted(sessions.finish(job, *overrides)[0], prompt)


def chats(questions, system=SYSTEM, answer=None, **more):
    opening = [{"role": "system", "content": system}] if system else []
    answer = answer or assistant("a dog")
    return [chat_shapes.row(f"c{n}", *opening, user(each), answer, **more) for n, each in enumerate(questions)]


def make(kind, folder):
    """Returns a LoRA run on pairs, on pairs whose tokens are kept apart, on chats with tools, or on dated chats."""
    base, lora = save_base(folder / "base", DATED_PARTS if kind == "dated" else chat_shapes.CHATML), {"r": 2}
    filled, data = [TEMPLATE.replace("{text}", text) for text in (TEXT, "a dog")], {"prompt_template": TEMPLATE}
    if kind == "pairs":
        return train(folder, base, [tiny.row(text, text) for text in filled], lora=lora, data=data)
    if kind == "apart":
        return train(folder, base, [tiny.row("a", TEXT)], "data.pair_tokens=apart", lora=lora)
    if kind == "dated":
        return train(folder, base, chats(filled), lora=lora, data=data)
    return train(folder, base, chats(filled, tools=TOOLS), "model.chat_template=chatml", lora=lora, data=data)


@pytest.fixture(scope="session")
def prompted(tmp_path_factory):
    """Returns the run of one of the KINDS, made once."""
    return functools.cache(lambda kind: make(kind, tmp_path_factory.mktemp(kind)))


def earlier_release(name):
    """Copies a run that eb39e1e finished into the present folder, with its base and its data."""
    shutil.copytree(EB39E1E, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("stopped", "finished"))
    return shutil.copytree(EB39E1E / "finished" / name, Path("runs", name))
