"""What the speed benchmark trains on, and the settings of TRL that could be its best there."""

import csv
import json
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from benchmarks.timed_runs import CORES, MODEL
from tests import gsm8k, tiny

LORA = {"r": 16, "alpha": 32, "dropout": 0}


@dataclass(frozen=True)
class Work:
    """A job to time, and the targets for its speed. The first of its steps warms up, and isn't timed."""

    title: str
    rows: Callable
    batch: int
    steps: int
    lora: dict | None = field(default_factory=LORA.copy)
    precision: str = "fp32"
    packs: int | None = CORES  # None leaves the plan to Truetune
    checkpoints_activations: bool = False  # on both sides
    longest_first: bool = True
    trl_settings: tuple = ()  # each is the arguments of trl_peer.py
    trl_work: str | None = None  # another work, at which TRL has the speed that it would have at this one
    baseline: str | None = None  # another work, to compare our own speed with
    # The targets.
    of_roof: float | None = None
    times_trl: float | None = None
    times_baseline: float | None = None

    def in_order(self):
        """Returns the rows of all steps. With `longest_first`, memory has reached its peak once the clock starts."""
        rows = self.rows()
        steps = [rows[step * self.batch :][: self.batch] for step in range(self.steps)]
        if self.longest_first:
            steps.sort(key=lambda step: -sum(len(row["prompt"] + row["target"]) for row in step))
        return [row for step in steps for row in step]

    def write_job(self, folder, model=MODEL):
        train = {
            "batch_size": self.batch,
            "packs_per_step": self.packs,
            "precision": self.precision,
            "activation_checkpointing": self.checkpoints_activations,
            "learning_rate": 2e-5 if self.lora is None else 2e-4,
            "lr_scheduler": "constant",
            "warmup_steps": 0,
            "checkpoint_budget_gib": 0,  # in so short a run, that would be one at nearly every step
            "shuffle": False,
            "samples": 0,
        }
        return tiny.write_job(
            folder,
            model,
            self.in_order(),
            short_rows()[-2:],
            lora=self.lora,
            train=train,
            data={"max_seq_len": 8192},
            cluster={"workers": CORES, "gpus_per_worker": 0},
        )

    def with_defaults(self, name):
        """Returns this work, whose name is given, with the default plan and dropout."""
        lora = {key: value for key, value in self.lora.items() if key != "dropout"}
        title = f"{self.title}, default plan and dropout"
        return Work(title, self.rows, self.batch, self.steps, lora, packs=None, baseline=name, times_baseline=0.85)


def shared_lines(*path):
    return [json.loads(line) for line in Path(os.environ["TRUETUNE_TEST_DATA"], *path).read_bytes().splitlines()]


def few_shot_rows():
    """GSM8K's first four problems, worked, open every prompt. The answer is the number alone."""
    rows = gsm8k.rows()
    opening = "".join(f"{row['prompt']}{row['target']}\n\n" for row in rows[:4])
    return [row | {"prompt": opening + row["prompt"], "target": row["target"].split("\n")[-1]} for row in rows[4:]]


def short_rows():
    """The E2E NLG data (Novikova, Dušek and Rieser, 2017), shuffled: in the file, neighbours share their prompt."""
    with Path(os.environ["TRUETUNE_TEST_DATA"], "e2e-nlg", "devset.csv").open(encoding="utf-8", newline="") as file:
        pairs = sorted({(row["mr"] + "\n", row["ref"]) for row in csv.DictReader(file)})
    random.Random(0).shuffle(pairs)
    return [tiny.row(f"e2e-{n}", *pair) for n, pair in enumerate(pairs)]


def tool_rows():
    """The drone commands of OpenAI's cookbook. Every prompt opens with the same instructions and the same tools."""
    rows = []
    for number, line in enumerate(shared_lines("openai-chat", "drone_training.jsonl")):
        system, user, answer = line["messages"]
        prompt = f"{system['content']}\n{json.dumps(line['tools'])}\n{user['content']}\n"
        rows.append(tiny.row(f"drone-{number}", prompt, json.dumps(answer["tool_calls"][0]["function"])))
    return rows


def long_rows(answers):
    """Two stories of SQuALITY (Wang et al., 2022), each with so many of its 20 answers, as one step.

    A row has about 7,000 tokens, and takes a core minutes, so a step of short rows comes first to warm up.
    """
    stories = shared_lines("squality", "dev.jsonl")
    rows = short_rows()[: 2 * answers]
    for number in (10, 13):  # of like lengths, and so are their answers
        story = stories[number]
        pairs = [
            (f"{story['document']}\n\n{question['question_text']}\n", response["response_text"])
            for question in story["questions"]
            for response in question["responses"]
        ]
        rows += [tiny.row(f"story-{number}-{n}", *pair) for n, pair in enumerate(pairs[:answers])]
    return rows


ONE, FOUR = "--micro-batch=1", "--micro-batch=4"
COMPILED = f"{ONE} --compile"
UNPADDED = f"{FOUR} --padding-free"  # compiled, it is over ten times slower
GSM8K = Work("GSM8K", gsm8k.rows, batch=8, steps=4, trl_settings=(COMPILED, ONE), of_roof=0.7)
FEW_SHOT = Work("Shared prompt", few_shot_rows, batch=16, steps=3, trl_settings=(COMPILED, ONE), times_trl=9)
TOOLS = Work("Tools", tool_rows, batch=8, steps=3)
# Two processes that kept the activations of such rows would take over 20 GiB.
LONG = Work("Long rows", partial(long_rows, 1), batch=2, steps=2, checkpoints_activations=True, longest_first=False)
WORKS = {
    "gsm8k": GSM8K,
    "short": Work("Short rows", short_rows, batch=8, steps=7, trl_settings=(UNPADDED, FOUR), of_roof=0.6),
    "bf16": replace(
        GSM8K, title="GSM8K in bf16", precision="bf16", of_roof=None, times_trl=3, baseline="gsm8k", times_baseline=1.6
    ),
    "full": replace(GSM8K, title="Every weight", lora=None, steps=3, of_roof=None, times_trl=1.7),
    "few-shot": FEW_SHOT,
    "tools": TOOLS,
    "gsm8k-default": GSM8K.with_defaults("gsm8k"),
    "few-shot-default": FEW_SHOT.with_defaults("few-shot"),
    "tools-default": TOOLS.with_defaults("tools"),
    "long": replace(LONG, title="Long rows, one answer", trl_settings=(ONE,), times_trl=2),
    # TRL computes the story again for each answer, which would take it hours, at the same tokens a second.
    "long-all": replace(
        LONG, title="Long rows, all answers", rows=partial(long_rows, 20), batch=40, trl_work="long", times_trl=8
    ),
}
