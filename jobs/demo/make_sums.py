"""Generates the rows of jobs/calculator-start.yaml and jobs/calculator.yaml. Run it from the project's root."""

import json
import random
from pathlib import Path

from transformers.utils import get_json_schema

from examples.calculator import calculate

QUESTIONS = {
    "+": ["What is {a} + {b}?", "Add {a} and {b}.", "I had {a} coins and found {b} more. How many have I now?"],
    "-": ["What is {a} - {b}?", "Take {b} from {a}.", "I had {a} coins and spent {b}. How many are left?"],
    "*": ["What is {a} * {b}?", "Multiply {a} by {b}.", "There are {a} boxes of {b} coins. How many coins is that?"],
}
ROWS = {"start": 48, "train": 400, "val": 96}


def conversation(draw, is_start):
    """The start shows a call for sums in symbols alone. Sums in words come later, with no call to copy."""
    sign, a, b = draw.choice(list(QUESTIONS)), draw.randint(1000, 9999), draw.randint(100, 999)
    question = draw.choice(QUESTIONS[sign][:1] if is_start else QUESTIONS[sign]).format(a=a, b=b)
    result = str(calculate(expression := f"{a} {sign} {b}"))
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    messages = [{"role": "user", "content": question}, *turns * is_start, {"role": "assistant", "content": result}]
    return {"messages": messages} | ({"tools": [get_json_schema(calculate)]} if is_start else {})


def manifest(split):
    draw, row = random.Random(split), {"schema_version": "truetune-chat-v1"}
    rows = (row | {"id": f"{split}-{n}"} | conversation(draw, split == "start") for n in range(ROWS[split]))
    return "".join(json.dumps(each) + "\n" for each in rows).encode()


if __name__ == "__main__":
    for split in ROWS:
        Path(__file__).with_name(f"sums-{split}.jsonl").write_bytes(manifest(split))
