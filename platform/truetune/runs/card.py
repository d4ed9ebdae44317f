"""Writes the model card of a run's `model/` and `adapter/`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from truetune.data.rows import CHAT, PAIR
from truetune.errors import counted
from truetune.runs.record import RunRecord
from truetune.runs.verdict import headline, is_sampled, method_of, task_changes

CARD = "README.md"


def code(text: str, limit: int = 300) -> str:
    """Returns a user's text as a Markdown code span, in which nothing is markup."""
    text = " ".join(text[:limit].split()).encode(errors="replace").decode() + "…" * (len(text) > limit)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text or ' '}`"


def card(record: RunRecord, summary: dict[str, Any], is_adapter: bool) -> str:
    """Returns the card's Markdown. It holds no row of the data."""
    job, pins = record.job, record.pins
    base = job.model.name
    front = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    front |= {"base_model": base} if job.model.revision and not job.model.from_scratch else {}
    how = "trained from scratch" if job.model.from_scratch else f"fine-tuned with {method_of(job)}"
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "tags: [truetune]", "---", ""]
    lines += [f"# {code(job.name)}", "", f"{'An adapter for ' * is_adapter}{code(base)}, {how} by Truetune.", ""]
    lines += ["## Use", "", *_use(record, is_adapter), "", "## Results", "", *_results(summary), "", "## Training", ""]
    lines += [f"- Base: {code(base)}, pin {code(pins.model.pin)}. Its licence applies."]
    lines += [f"- Teacher: {code(pins.teacher.name)}, pin {code(pins.teacher.pin)}"] if pins.teacher else []
    lines += [f"- The adapter is merged into the {summary['merged_into']} base"] if summary.get("merged_into") else []
    lines += [f"- Went on from the adapter {code(pins.adapter.name)}"] if pins.adapter else []
    for split, pin in ((key.partition(".")[0], pin) for key, pin in pins.manifests.items()):
        size = counted(pin.examples, "example")
        lines += [f"- {split.capitalize()}: {code(pin.path)}, {size}, SHA-256 {code(pin.sha256)}"]
    train = job.train
    lines += [
        f"- {counted(summary['total_steps'], 'step')} of {counted(train.batch_size, 'example')}, "
        f"at a rate of {train.learning_rate:g}"
    ]
    if summary["kept_step"] != summary["total_steps"]:
        lines += [f"- This is the model after step {summary['kept_step']:,}, the best by {code(train.best_by)}"]
    return "\n".join(lines) + "\n"


def _use(record: RunRecord, is_adapter: bool) -> Iterator[str]:
    data, kinds = record.job.data, record.kinds
    template = data.prompt_template
    prompt = ascii(template or "Your prompt").replace("`", r"\x60")
    if template:
        yield from ["Write each prompt as in training, with your text in place of each name in braces.", ""]
    yield "```python"
    if is_adapter:
        yield "from peft import PeftConfig, PeftModel"
    yield "import transformers"
    yield ""
    yield f'folder, prompt = ".", {prompt}'
    yield "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)"
    kind = f"transformers.{record.auto_class}"
    if is_adapter:
        yield "config = PeftConfig.from_pretrained(folder)"
        yield f"model = {kind}.from_pretrained(config.base_model_name_or_path, revision=config.revision)"
        if record.job.model.new_tokens:
            yield "model.resize_token_embeddings(max(len(tokenizer), len(model.get_input_embeddings().weight)))"
        yield "model = PeftModel.from_pretrained(model, folder)"
    else:
        yield f"model = {kind}.from_pretrained(folder)"
    if CHAT in kinds:
        yield 'messages = [{"role": "user", "content": prompt}]'
        yield 'options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}'
        yield "inputs = tokenizer.apply_chat_template(messages, **options)"
    else:
        is_bare = PAIR in kinds and data.pair_tokens == "apart"
        yield f'inputs = tokenizer(prompt, return_tensors="pt"{", add_special_tokens=False" * is_bare})'
        if record.appends_eos and not is_bare:
            yield 'inputs["input_ids"] = inputs.input_ids[:, :-1]  # the tokenizer appends EOS, and training did not'
    yield "stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id"
    yield "tokens = model.generate(inputs.input_ids, max_new_tokens=64, do_sample=False, eos_token_id=stops)"
    yield "print(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))"
    yield "```"


def _results(summary: dict[str, Any]) -> Iterator[str]:
    yield f"On {counted(summary['val_examples'], 'example')}: {summary['validated_on']}."
    final = summary["final_val"]
    yield from ["", f"| | {headline(final)[0]} | token accuracy |", "| --- | --- | --- |"]
    for name, key in {"Before": "initial_val", "After": "final_val", "As `model/` is saved": "shipped_val"}.items():
        if figures := summary.get(key):
            yield f"| {name} | {headline(final | figures)[1]:.4f} | {figures['accuracy']:.1%} |"
    if is_sampled(final):
        yield from ["", "Those are of the answers that the model sampled."]
    if "reward_accuracy" in summary["final_val"]:
        yield from ["", f"It prefers the chosen answer in {summary['final_val']['reward_accuracy']:.1%} of the pairs."]
    for name, figures, change in task_changes(summary):
        yield from [
            "",
            f"{code(name)} on {counted(summary['eval']['rows'], 'row')}: {figures}. The change is {change}.",
        ]
