"""GRPO on episodes of three turns beside TRL's GRPOTrainer with tools, and what a slow tool adds to a step.

python -m benchmarks.episode_speed [--rounds 3]

A first run teaches the model to call the tool twice, with random numbers, under a template whose calls TRL can read.
"""

import argparse
import inspect
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import trl
from transformers.utils import get_json_schema

from benchmarks.grpo_speed import steps_per_minute
from benchmarks.speed import OURS, trl_runner
from benchmarks.tables import row, table
from benchmarks.timed_runs import CORES, alternate, run, run_truetune
from benchmarks.works import LORA
from tests import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, STEPS, TARGET, SLOW_S = 2, 8, 3, 2.5, 0.2
SETTINGS = "--micro-batch 2"


def look_up(number: int) -> int:
    """Returns the number that follows.

    Args:
        number: Any.
    """
    time.sleep(float(os.environ.get("TOOL_SECONDS", 0)))
    return number * 7 % 997


def varied(answer, **_):
    return sum(answer.encode()) % 101


def conversation(draw, number):
    messages = [{"role": "user", "content": f"Look up two numbers for order {number}."}]
    for asked in (draw.randint(100, 999), draw.randint(100, 999)):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"number": asked}}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}]
        messages += [{"role": "tool", "content": str(look_up(asked))}]
    messages += [{"role": "assistant", "content": f"I choose {draw.randint(100, 999)}."}]
    return tiny.chat_row(str(number), *messages) | {"tools": [get_json_schema(look_up)]}


def write_job(folder):
    draw, start = random.Random(0), folder / "start"
    start.mkdir()
    rows = [conversation(draw, number) for number in range(40)]
    job = tiny.write_job(start, MODEL, rows[1:], rows[:1], lora=LORA, train={"batch_size": 2, "learning_rate": 6e-4})
    template = Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja"
    more = [f"model.chat_template={template}", "train.samples=0", "model.dtype=fp32", f"output={start}/run"]
    run(["-m", "truetune", "train", job, *more], cwd=start)
    (folder / "code.py").write_text("\n".join(["import os, time", *map(inspect.getsource, (look_up, varied))]))
    prompts = [{"schema_version": "truetune-prompt-v1", "id": x["id"], "prompt": x["messages"][:1]} for x in rows]
    grpo = {"tools": [f"{folder}/code.py:look_up"], "rewards": [f"{folder}/code.py:varied"], "group_size": GROUP}
    grpo |= {"max_new_tokens": 160, "max_turns": 3, "temperature": 0.7}
    train = {"batch_size": PROMPTS, "learning_rate": 1e-5, "samples": 0, "shuffle": False, "precision": "fp32"}
    sections = {"lora": LORA | {"dropout": 0}, "cluster": {"workers": CORES, "gpus_per_worker": 0}}
    model = start / "run/model"
    return tiny.write_job(folder, model, prompts[-PROMPTS * STEPS :], prompts[:1], grpo=grpo, train=train, **sections)


def with_slow_tool(job, scratch):
    os.environ["TOOL_SECONDS"] = str(SLOW_S)
    try:
        return run_truetune(job, scratch)
    finally:
        del os.environ["TOOL_SECONDS"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    runners = {OURS: run_truetune, "a slow tool": with_slow_tool, "TRL": trl_runner(SETTINGS, "episode_peer")}
    with tempfile.TemporaryDirectory() as folder:
        results = alternate(runners, write_job(Path(folder)), parser.parse_args().rounds)
    seconds = {name: 60 / statistics.median(map(steps_per_minute, runs)) for name, runs in results.items()}
    lengths = {name: statistics.mean(runs[0].answer_lengths[1:]) for name, runs in results.items()}
    table("trainer", "seconds a step", "times TRL's speed", "sampled tokens of an episode")
    for name, spent in seconds.items():
        row(name, f"{spent:.1f}", f"{seconds['TRL'] / spent:.2f}", f"{lengths[name]:.0f}")
    print(f"One after another, a worker's slow calls would add {2 * SLOW_S * GROUP * PROMPTS / CORES:.1f} s.")
    if not 0.9 < lengths[OURS] / lengths["TRL"] < 1.1:
        sys.exit("Not comparable: the episodes' lengths differ by over a tenth.")
    if seconds["TRL"] < TARGET * seconds[OURS]:
        sys.exit(f"Missed the target of {TARGET}.")


if __name__ == "__main__":
    main()
