"""A trainer and its steps from the core alone, so that they need no more than torch, transformers and PEFT."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from truetune.data.examples import Example, Pack, Step
from truetune.distributed.group import Group
from truetune.job.method import Method
from truetune.job.model_files import ModelFiles
from truetune.train.build import build_trainer
from truetune.train.config import TrainerConfig

# These stand in for a job's sections, which need pydantic.
TRAIN = {"learning_rate": 1e-3, "lr_scheduler": "constant", "warmup_steps": 0, "weight_decay": 0.0, "seed": 0}
TRAIN |= {"max_grad_norm": 1.0, "exact": True, "activation_checkpointing": False, "require_fast_path": False}
TRAIN |= {"betas": [0.9, 0.999], "weight_decay_on": "all", "warmup_ratio": None, "moments": "fp32"}
DISTILL = SimpleNamespace(method=Method("truetune.losses.distillation:Distillation"), temperature=2.0, alpha=0.7)


def lora(r=16, dropout=0.0, **more):
    usual = dict.fromkeys(("experts", "use_rslora", "use_dora", "exclude_modules", "modules_to_save"), False)
    return SimpleNamespace(r=r, alpha=2 * r, dropout=dropout, target_modules="all-linear", **usual | more)


def files(folder):
    return ModelFiles(str(folder), None, folder)


def config(folder, steps, lora=None, shard=False, teacher=None, top_k=None, trained_tokens=(), **train):
    longest = max(len(example.tokens) for step in steps for pack in step.packs for example in pack.examples)
    settings = lora, SimpleNamespace(**TRAIN | train), teacher and DISTILL, shard
    plan = len(steps), len(steps[0].packs), longest
    return TrainerConfig(
        replace(files(folder), trained_tokens=trained_tokens), *settings, *plan, teacher and files(teacher), top_k
    )


def trainer(config, device, warn=print):
    return build_trainer(config, device, {}, warn, Group.world())[0]


def examples_of(encoded):
    """From pairs of tokens and a prompt's length."""
    return [Example(str(n), np.array(each), np.arange(len(each)) >= start) for n, (each, start) in enumerate(encoded)]


def steps_of(examples, batch_size, packs=1):
    """Steps in order, each with all its packs."""
    steps = []
    for number, start in enumerate(range(0, len(examples), batch_size), 1):
        batch = examples[start : start + batch_size]
        counts = len(batch), sum(len(each.tokens) for each in batch), sum(len(each.targets) for each in batch)
        steps.append(Step(number, 1, False, *counts, [Pack(n, batch[n::packs]) for n in range(packs)]))
    return steps


def own_packs(step):
    """The step as this worker gets it."""
    group = Group.world()
    return Step(**vars(step) | {"packs": step.packs[group.rank :: group.size]})
