"""The results that `check` and `train` print."""

import shlex
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.filesize import decimal

from truetune.cli.jobs.next_command import generate_command
from truetune.cli.progress import parameters, short_count
from truetune.data.index import EMPTY, SplitIndex
from truetune.data.mixture import stages_of
from truetune.data.plan import Plan
from truetune.errors import counted, quote
from truetune.job.model_files import ModelFiles
from truetune.job.schema import Job
from truetune.preflight.checked_data import CheckedData
from truetune.preflight.defaults import settle_defaults
from truetune.preflight.inputs import Inputs
from truetune.preflight.model_info import ModelInfo
from truetune.preflight.precision import describe_precision
from truetune.runs.folder import RunFolder
from truetune.runs.record import read_record
from truetune.runs.results.registration import faults_of
from truetune.runs.results.verdict import has_validation, task_changes
from truetune.signals.log_files import LogReader
from truetune.storage.location import locate
from truetune.tracking.review import samples_in
from truetune.train.selection import Criterion

if TYPE_CHECKING:
    from truetune.preflight.memory import MemoryEstimate

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
SHOWN_ANSWERS, SAMPLE_LINES = 3, {"prompt": "prompt", "target": "target", "answer": "after"}


def _named(base: ModelFiles) -> str:
    return base.name + (f" at {base.revision}" if base.revision else "")


def describe_plan(inputs: Inputs, info: ModelInfo, data: CheckedData, estimate: "MemoryEstimate", samples: int) -> str:
    from truetune.cli.jobs import previews  # these import torch, which a finished run has no need of
    from truetune.preflight.sharing import computed_per_step

    plan = data.training
    lines = [
        f"model: {_named(inputs.base)}"
        + (", from scratch" if inputs.job.model.from_scratch else "")
        + (", in 4 bits" if info.sizes.is_quantised else ""),
        f"  {parameters(info.sizes.total - info.sizes.carried, info.sizes.trainable)}",
    ]
    if inputs.teacher and info.teacher:
        lines += [f"teacher: {_named(inputs.teacher)}", f"  {short_count(info.teacher.sizes.total)} parameters"]
    if data.caches:
        size, cache = sum(each.size for each in data.caches.values()), data.caches["train"]
        there = sum(len(list(each.folder.glob("part-*"))) for each in data.caches.values())
        lines += [
            f"teacher cache: {cache.root}",
            f"  size               {decimal(size)} ({size} bytes), for the top {cache.format.top_k} of each token",
            f"  parts there        {there} of {sum(len(each.parts) for each in data.caches.values())}",
        ]
    if cache_of_images := data.images.caches.get("model"):
        tokens = {image.sha256: image.count for index in data.indexes.values() for image, _ in index.images}
        size = 4 * info.sizes.width * sum(tokens.values())
        more = "several times " if inputs.job.model.train_vision == "projector" else "about "
        lines += [f"image cache: {cache_of_images.root}", f"  size               {more}{decimal(size)}"]
    for split, index in data.indexes.items():
        examples = index.examples
        lengths = np.percentile(examples.lengths, list(PERCENTILES.values()), method="inverted_cdf")
        lines += [
            f"{split}: {index.manifests}",
            f"  examples           {len(examples)}",
            f"  tokens             {examples.tokens.sum()}",
            *([] if inputs.job.method.rollouts else [f"  supervised tokens  {examples.supervised.sum()}"]),
            "  length             " + ", ".join(f"{n} {v}" for n, v in zip(PERCENTILES, lengths, strict=True)),
            f"  rejections         {len(index.rejections)}",
        ]
        if any(index.balance):
            lines.append("  answers            {} good, {} bad".format(*index.balance))
        if index.images:
            counts = {image.sha256: image.count for image, _ in index.images}.values()
            each = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else min(counts)
            lines.append(f"  images             {len(counts)}, of {each} tokens each")
        if len(index.forgotten):
            lines.append(f"  forgotten          {len(index.forgotten)}")
        if split == "val" and data.seen_val_rows:
            lines.append(f"  left out           {data.seen_val_rows}, whose prompts are in the training data")
        lines += _mixture(index, inputs.job, plan) if split == "train" else []
    if "val" not in data.indexes:
        lines.append(f"val: none, so nothing is validated, and {len(data.validation.examples)} train rows are measured")
    lines.append(f"lengths of the train {'prompts' if inputs.job.method.rollouts else 'examples'}, in tokens:")
    lines += previews.histogram(data.indexes["train"].examples.lengths)
    lines += previews.samples(data.indexes["train"], info.tokenizer, samples)
    lines += [
        "plan:",
        *([f"  loss               {inputs.job.method.title}"] if inputs.job.method.title else []),
        *_objective_lines(settle_defaults(inputs.job, data)),
        f"  steps              {plan.total_steps}",
        f"  epochs             {plan.epochs:.3g}"
        + (f", over {len(plan.stages)} stages" if len(plan.stages) > 1 else ""),
        f"  learning rate      {data.train.learning_rate:g}",
        f"  batch size         {plan.batch_size}",
        f"  packs per step     {plan.packs_per_step}",
        f"  tokens per step    {'up to ' if inputs.job.method.rollouts else ''}{plan.tokens_per_step:.0f}",
    ]
    if not (inputs.job.method.rollouts or info.obstacle(data.longest)):
        computed = computed_per_step(plan, data.indexes["train"], info.tokenizer, estimate.micro_batch_limit)
        lines.append(f"  computed per step  {computed:.0f}, after sharing prefixes")
    activations = "kept"
    if estimate.recomputed:
        activations = f"computed again in {estimate.recomputed} of {info.sizes.layers} layers"
    if estimate.chooses_recomputed:
        activations += ", though each worker goes by its own GPU's memory"
    lines.append(f"  activations        {activations}")
    earlier = inputs.earlier()
    lines.append(f"  precision          {describe_precision(inputs.job, earlier.device if earlier else None)}")
    if task := data.policy_task:
        count = inputs.job.method.answers_per_prompt
        lines.append(f"  sampled answers    {count} to each prompt, of up to {task.max_new_tokens} tokens")
        lines += [f"  episodes           of up to {task.world.settings.max_turns} turns"] if task.world else []
        lines += [f"  rewards            {' + '.join(task.scorers.names)}"] if task.scorers else []
    for key, function in inputs.functions.items():
        lines.append(f"  {key:<18} {function.file}:{function.name}, SHA-256 {function.pin}")
    if estimate.whole_logits:
        cost = f"{estimate.whole_logits / 2**20:,.0f} MiB"
        lines.append(f"  logits             a whole example's at once, which takes {cost} more, and is slower")
    if scorers := data.tasks.task.scorers:
        rows, room = counted(len(data.tasks.questions), "row"), data.tasks.task.max_new_tokens
        lines.append(f"  task metrics       {', '.join(scorers.names)}, on {rows} of up to {room} new tokens")
    for name, model in {"path": info, "teacher's path": info.teacher}.items():
        if model:
            why = model.obstacle(data.longest)
            lines.append(
                f"  {name:<18} "
                + (f"{why.path}, because {why.reason}" if why else "fast, if it passes the parity check")
            )
    return "\n".join([*lines, *previews.memory(estimate)])


def _objective_lines(job: Job) -> list[str]:
    """Returns the settings of the objective that may follow from the rows."""
    if job.kto:
        return [f"  weights            {job.kto.good_weight:g} for a good answer, {job.kto.bad_weight:g} for a bad one"]
    labels = job.method.head.labels if job.method.head else ()
    return [f"  labels             {len(labels)}: {quote(labels, 200)}"] if labels else []


def _mixture(index: SplitIndex, job: Job, plan: Plan) -> list[str]:
    """Returns each manifest's share of its stage's first epoch, unless there is nothing to mix."""
    if len(index.manifests.places) == 1 and not plan.stages:
        return []
    lines, stages = [], stages_of(index, job.data)
    for epoch, parts, pins in zip(plan.first_epochs, stages, job.data.stages("train"), strict=True):
        taken = [plan.in_slots(part.positions(epoch, plan.seed)) for part in parts]
        tokens = [int(index.examples.supervised[each[each != EMPTY]].sum()) for each in taken]
        total, number = sum(part.quota for part in parts), next(iter(pins.values())).stage
        start = f"stage {number}, from step {plan.steps_before(epoch) + 1}, in its first epoch:"
        lines.append(start if len(stages) > 1 else "mixture, in the first epoch:")
        lines += [
            f"  {pin.path}: {part.count} x {pin.repeat:g} = {part.quota} examples ({part.quota / total:.1%})"
            + (f", {own} supervised tokens ({own / sum(tokens):.1%})" if any(tokens) else "")
            for pin, part, own in zip(pins.values(), parts, tokens, strict=True)
        ]
    return lines


def describe_run(output: str, summary: dict[str, Any]) -> str:
    folder = RunFolder(locate(output))
    record = read_record(folder)
    job, device = record.job, record.last_device
    before, after = summary["initial_val"], summary["final_val"]
    lines = [
        f"{job.name}: {counted(summary['total_steps'], 'step')} in {summary['total_training_time_s']:.0f} s, "
        + ("validated on" if has_validation(summary) else "not validated: the figures are of")
        + f" {summary['validated_on']}",
    ]
    rows, accuracy = {}, job.method.accuracy_name.replace("_", " ")
    if summary["reused_steps"]:
        rows["reused"] = f"{counted(summary['reused_steps'], 'step')} of another run, whose time is counted above"
    if summary["seen_val_rows"]:
        rows["left out"] = f"{counted(summary['seen_val_rows'], 'validation row')} with a prompt of the training data"
    if summary.get("stopped_early"):
        patience = job.train.patience
        causes = [f"after {patience} validations with no better {Criterion.of(job).metric}"] if patience else []
        causes += [job.method.stop_reason] if job.method.stop_reason else []
        rows["stopped early"] = ", or ".join(causes)
    if job.train.keep == "best":
        rows["kept"] = f"step {summary['kept_step']}, the best by {Criterion.of(job).metric}"
    for change in task_changes(summary):
        rows[change.name] = f"{change.figures}, on {counted(change.difference['rows'], 'row')}"
        rows[f"{change.name} change"] = change.in_words
    for name in (name for name in after if name not in rows and name not in ("unstopped", *job.method.unshown)):
        # An objective's metric that training can't change, such as a teacher's loss, is shown once.
        is_fixed = before.get(name) == after[name] and name not in ("loss", "perplexity", "accuracy")
        earlier = "" if is_fixed or name not in before else f"{before[name]:.4f} -> "
        rows[accuracy if name == "accuracy" else name] = f"{earlier}{after[name]:.4f}"
    if summary.get("unstopped") is not None:
        rows["never stopped"] = f"{summary['unstopped']:.1%} of the {'answers' if 'unstopped' in after else 'samples'}"
    if (shipped := summary.get("shipped_val")) and shipped["loss"] != after["loss"]:
        rows["as saved"] = f"{job.method.headline} {job.method.headline_of(shipped):.4f}"
        rows["as saved"] += "" if job.method.rollouts else f", {accuracy} {shipped['accuracy']:.4f}"
        rows["as saved"] += "".join(
            f", {each.name} {shipped[each.name]:.4f}" for each in task_changes(summary) if each.name in shipped
        )
    rows["saved in fp32"] = summary.get("saved_in_fp32") or ""
    if merges := summary.get("merged_val_loss"):
        losses = ", ".join(f"{name} {loss:.4f}" for name, loss in merges.items())
        rows["merged into"] = f"the {summary['merged_into']} base (val_loss: {losses})"
    for name, entry in {"path": "path", "teacher's path": "teacher_path"}.items():
        reason = device.get(f"{entry}_reason")
        rows[name] = device.get(entry, "") + (f", because {reason}" if reason else "")
    rows["kernels that fell back"] = device.get("teacher_fallbacks") or device.get("fallbacks", "")  # it has both
    rows |= {"model": str(folder.model), "adapter": str(folder.adapter) if job.lora else ""}
    rows["GGUF"] = str(folder.gguf) if job.export else ""
    rows |= {"MLflow run": summary["mlflow_run_id"], "registered": record.registered or ""}
    if job.mlflow.registered_model and not record.registered:
        rows["not registered"] = ", and ".join(faults_of(summary).values())
    if summary["suspects"]:
        count = counted(summary["suspects"], "row")
        rows["suspects"] = f"{count} with a far higher loss than the rest. See: truetune audit {shlex.quote(output)}"
    if summary["still_improving"]:
        more = f"max_steps={2 * summary['total_steps']}" if job.train.max_steps else f"epochs={2 * job.train.epochs}"
        more += f" train.learning_rate={job.train.learning_rate:g}"  # a longer run may have a lower default
        more += f" --from {shlex.quote(output)}" if job.train.lr_scheduler in ("wsd", "constant") else ""
        rows["still improving"] = f"the loss was still falling fast at the end. Try train.{more} with another output"
    rows = {name: value for name, value in rows.items() if value}
    width = max(map(len, rows)) + 1
    lines += [f"  {name:<{width}} {value}" for name, value in rows.items()]
    samples = samples_in(LogReader().new_events(folder.first_workers_logs()))
    for sample in [each for each in samples if each["after"]][:SHOWN_ANSWERS]:
        lines += [f"{name:>8}: {quote(sample[key], 200)}" for name, key in SAMPLE_LINES.items() if sample[key]]
    return "\n".join([*lines, f"Next: {generate_command(output, record)}"])
