"""A tiny model that has half learnt to call a tool, and jobs in which it does."""

import random

import torch

from tests import plain, tiny
from truetune.job.named_template import read_template

SOURCE = '''
import itertools, os, pathlib, time

def f(x: int) -> str:
    """Doubles."""
    with open(pathlib.Path(__file__).with_name("calls"), "a") as log:
        print(x, file=log)
    if x == 3:
        raise ValueError("not three")
    return {result}

def again(messages, metadata):
    return None if len(messages) > 2 + metadata["n"] % 3 else f"go on {{len(messages)}}"

def varied(answer, messages):
    return sum(str(messages).encode()) % 5
'''
IMPURE = "os.urandom(2).hex()"
TRAIN = {"batch_size": 4, "learning_rate": 0.001, "shuffle": False}
ROOM, STEPS = 110, 500


def rows(count, prefix="t"):
    return [
        each | {"prompt": [{"role": "user", "content": f"{prefix}{n} cat"}]}
        for n, each in enumerate(tiny.prompt_rows(count, prefix))
    ]


def save_model(folder):
    """After any prompt it mostly calls `f` with a digit, and after any result it mostly writes a word or two."""
    tokenizer, draw = tiny.tokenizer(), random.Random(0)
    model = plain.load(tiny.save_model(folder, "llama", spread=0, hidden_size=64, head_dim=32)).train()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, 2 - 2 * step / STEPS)
        call = f'<tool_call>{{"name": "f", "arguments": {{"x": {draw.randint(1, 4)}}}}}</tool_call>{tiny.EOS}\n\n'
        words = " ".join(draw.choices(tiny.WORDS[:4], k=draw.randint(1, 2)))
        text = f"### Tools:\nf\n\n### User:\n{draw.choice('tv')}{draw.randint(0, 9)} cat\n\n### Assistant:\n"
        result = draw.choice([2, 4, 8, "Error: ValueError: not three", draw.randbytes(2).hex()])
        text += f"{call}### Tool:\n{result}\n\n### Assistant:\n" * (step % 5 > 0)
        tokens = torch.tensor([tokenizer.encode(text + words + tiny.EOS)])
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.save_pretrained(folder)
    template = read_template("plain")  # without its list of tools, which is long
    (folder / "chat_template.jinja").write_text(template.replace("tool.function | tojson", "tool.function.name"))
    return folder


def write_job(folder, model, result="2 * x", train=None, lora=None, **grpo):
    """`result` is what the tool returns. Each call leaves a line in `folder`/calls."""
    (folder / "agent.py").write_text(SOURCE.format(result=result))
    settings = {"tools": [f"{folder}/agent.py:f"], "rewards": [f"{folder}/agent.py:varied"], "group_size": 3}
    settings |= {"max_new_tokens": ROOM, "max_turns": 3, "temperature": 0.8} | grpo
    return tiny.write_job(folder, model, rows(8), rows(2, "v"), grpo=settings, lora=lora, train=TRAIN | (train or {}))
