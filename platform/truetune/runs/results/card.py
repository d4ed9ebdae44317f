"""Writes the model card of a run's `model/` and `adapter/`."""

import json
import re
from collections.abc import Iterator
from pprint import pformat
from typing import Any

from truetune.data.prompting import Prompting
from truetune.errors import counted
from truetune.job.model_files import public_name
from truetune.job.model_head import IN_ADAPTER
from truetune.runs.departures import describe_departures
from truetune.runs.record import RunRecord
from truetune.runs.results.verdict import has_validation, method_of, task_changes
from truetune.train.selection import Criterion

CARD = "README.md"


def code(text: str, limit: int = 300) -> str:
    """Returns a user's text as a Markdown code span, in which nothing is markup."""
    text = " ".join(text[:limit].split()).encode(errors="replace").decode() + ("…" if len(text) > limit else "")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text or ' '}`"


def card(record: RunRecord, summary: dict[str, Any], is_adapter: bool) -> str:
    """Returns the card's Markdown. It holds no row of the data, and no path of this machine."""
    job, pins = record.job, record.pins
    base = public_name(pins.model.name)
    task = "image-text-to-text" if record.prompting.images else "text-generation"
    task = "text-classification" if job.method.head else task
    front = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": task}
    front |= {"base_model": base} if job.model.revision and not job.model.from_scratch else {}
    how = "trained from scratch" if job.model.from_scratch else f"fine-tuned with {method_of(job)}"
    what = f"An adapter for {code(base)}" if is_adapter else code(base)
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "tags: [truetune]", "---", ""]
    lines += [f"# {code(job.name)}", "", f"{what}, {how} by Truetune.", ""]
    lines += ["## Use", "", *(_use_of_head if job.method.head else _use)(record, is_adapter), ""]
    lines += ["## Results", "", *_results(record, summary), "", "## Training", ""]
    lines += [f"- Base: {code(base)}, pin {code(pins.model.pin)}. Its licence applies."]
    if pins.teacher:
        lines += [f"- Teacher: {code(public_name(pins.teacher.name))}, pin {code(pins.teacher.pin)}"]
    lines += [f"- The adapter is merged into the {summary['merged_into']} base"] if summary.get("merged_into") else []
    lines += [f"- Went on from the adapter {code(public_name(pins.adapter.name))}"] if pins.adapter else []
    lines += [f"- {describe_departures(record)}"] if record.departures else []
    for key, pin in pins.manifests.items():
        split = key.partition(".")[0]
        size = counted(pin.examples, "example")
        size += f", each {repeat:g} times an epoch" if (repeat := job.data.pins[f"data.{key}"].repeat) != 1 else ""
        lines += [f"- {split.capitalize()}: {code(public_name(pin.file))}, {size}, SHA-256 {code(pin.sha256)}"]
    train = job.train
    lines += [
        f"- {counted(summary['total_steps'], 'step')} of {counted(train.batch_size, 'example')}, "
        f"at a rate of {train.learning_rate:g}"
    ]
    if summary["kept_step"] != summary["total_steps"]:
        lines += [
            f"- This is the model after step {summary['kept_step']:,}, the best by {code(Criterion.of(job).metric)}"
        ]
    return "\n".join(lines) + "\n"


def _use(record: RunRecord, is_adapter: bool) -> Iterator[str]:
    prompting = record.prompting
    if prompting.prompt_template:
        yield from ["Write each prompt as in training, with your text in place of each name in braces.", ""]
    yield "```python"
    yield from ["import datetime", "import re", ""] if prompting.date else []
    yield from ["import torch", "import transformers"]
    yield from ["from peft import PeftConfig, PeftModel"] if is_adapter else []
    yield ""
    yield f'folder, prompt = ".", {_literal(prompting.prompt_template or "Your prompt")}'
    yield "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)"
    kind = f"transformers.{record.auto_class}"
    yield "dtype = torch.float32  # as evaluation computes on a CPU; torch.bfloat16 takes half the memory"
    if is_adapter:
        yield "config = PeftConfig.from_pretrained(folder)"
        yield f"model = {kind}.from_pretrained(config.base_model_name_or_path, revision=config.revision, dtype=dtype)"
    else:
        yield f"model = {kind}.from_pretrained(folder, dtype=dtype)"
    yield "stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id"
    yield "model.generation_config = transformers.GenerationConfig(eos_token_id=stops)  # greedy, with no penalty"
    if is_adapter:
        if prompting.new_tokens:
            yield "model.resize_token_embeddings(max(len(tokenizer), len(model.get_input_embeddings().weight)))"
        yield "model = PeftModel.from_pretrained(model, folder)"
    yield from _chat_inputs(prompting) if prompting.chat else _text_inputs(record)
    given = "**inputs" if prompting.images else "inputs.input_ids"
    yield f"tokens = model.generate({given}, max_new_tokens={256 if prompting.chat else 64})"
    yield "answer = tokens[0, inputs.input_ids.shape[1] :]"
    yield "print(tokenizer.decode(answer[~torch.isin(answer, torch.tensor(stops))]))"
    yield "```"


def _use_of_head(record: RunRecord, is_adapter: bool) -> Iterator[str]:
    prompting, head = record.prompting, record.job.method.head
    assert head
    yield "```python"
    yield from ["import datetime", "import re", ""] if prompting.date else []
    yield from ["import torch", "import transformers"]
    yield from ["from peft import PeftConfig, PeftModel"] if is_adapter else []
    yield from ["", f'folder, prompt = ".", {_literal(prompting.prompt_template or "Your prompt")}']
    yield "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)"
    load = f"model = transformers.{record.auto_class}.from_pretrained"
    if is_adapter:
        yield "config = PeftConfig.from_pretrained(folder)"
        yield f'head = transformers.PreTrainedConfig.from_json_file(f"{{folder}}/{IN_ADAPTER}").config'
        yield 'head["id2label"] = dict(enumerate(head["id2label"].values()))'
        yield f"{load}(config.base_model_name_or_path, revision=config.revision, dtype=torch.float32, **head)"
        yield "model = PeftModel.from_pretrained(model, folder)"
    else:
        yield f"{load}(folder, dtype=torch.float32)"
    yield from _chat_inputs(prompting) if prompting.chat else _text_inputs(record)
    if head.labels:
        yield "probabilities = model(inputs.input_ids).logits[0].softmax(-1)"
        yield "print(model.config.id2label[probabilities.argmax().item()], probabilities.max().item())"
    else:
        yield f"stop = {_literal(prompting.stop_token)}  # the head reads this token"
        yield 'answer = tokenizer("Your answer" + stop, return_tensors="pt", add_special_tokens=False)'
        yield "print(model(torch.cat([inputs.input_ids, answer.input_ids], 1)).logits[0, 0].item())"
    yield "```"


def _chat_inputs(prompting: Prompting) -> Iterator[str]:
    messages, options = ['{"role": "user", "content": prompt}'], ["add_generation_prompt=True"]
    if prompting.system or "system" in prompting.varying:
        remark = "" if prompting.system else "  # each training conversation had its own"
        yield f"system = {_literal(prompting.system or 'Your system prompt')}{remark}"
        messages.insert(0, '{"role": "system", "content": system}')
    if prompting.tools or "tools" in prompting.varying:
        remark = (
            "" if prompting.tools else "  # put yours here, in OpenAI's form: each training conversation had its own"
        )
        yield f"tools = {_literal(prompting.tools)}{remark}"
        options.append("tools=tools")
    yield f"messages = [{', '.join(messages)}]"
    if prompting.content_as_parts:
        yield 'messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]'
    if prompting.images:
        yield 'messages[-1]["content"] = [{"type": "image"}, {"type": "text", "text": prompt}]'
    if prompting.date:
        yield f"today = datetime.date.fromisoformat({_literal(prompting.date)})  # as in training"
        yield r'calls = re.compile(r"strftime_now\(.(.*?).\)")'
        yield "template = calls.sub(lambda call: repr(today.strftime(call[1])), tokenizer.chat_template)"
        options.append("chat_template=template")
    yield f"text = tokenizer.apply_chat_template(messages, tokenize=False, {', '.join(options)})"
    if not prompting.images:
        yield 'inputs = tokenizer(text, return_tensors="pt", add_special_tokens=False)'
        return
    yield 'image = transformers.image_utils.load_image("your-image.png")'
    yield 'processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")'
    yield 'inputs = processor(text=[text], images=[[image]], return_tensors="pt", add_special_tokens=False)'


def _text_inputs(record: RunRecord) -> Iterator[str]:
    if not record.prompting.takes_bos:
        yield 'inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=False)'
        return
    yield 'inputs = tokenizer(prompt, return_tensors="pt")'
    if record.appends_eos:
        yield 'inputs["input_ids"] = inputs.input_ids[:, :-1]  # the tokenizer appends EOS, and training did not'


def _literal(value: Any) -> str:
    """Returns a user's text or JSON value as Python, with no backtick that could end the code block."""
    source = repr(value) if isinstance(value, str) else pformat(value, width=110, sort_dicts=False)
    return source.replace("`", r"\x60")


def _results(record: RunRecord, summary: dict[str, Any]) -> Iterator[str]:
    examples, final = counted(summary["val_examples"], "example"), summary["final_val"]
    method = record.job.method
    if has_validation(summary) and record.job.data.seen_prompts == "keep":
        yield f"On {examples} of the validation data. It may have been trained on their prompts."
    elif has_validation(summary):
        yield f"On {examples} that it wasn't trained on."
    else:
        yield f"On {examples} that it was trained on. No rows were held out, so new ones may go worse."
    metrics = list((summary.get("eval") or {"metrics": {}})["metrics"])
    chosen_by = record.job.train.best_by.removeprefix("val_")
    if chosen_by in final and chosen_by not in ("loss", "accuracy", *metrics):
        metrics.append(chosen_by)
    columns = [method.headline, method.accuracy_name.replace("_", " "), *map(code, metrics)]
    yield from ["", f"| | {' | '.join(columns)} |", f"| {' | '.join('---' for _ in ['', *columns])} |"]
    for name, key in {"Before": "initial_val", "After": "final_val", "As `model/` is saved": "shipped_val"}.items():
        if figures := summary.get(key):
            cells = [name, f"{method.headline_of(final | figures):.4f}", f"{figures['accuracy']:.1%}"]
            cells += [f"{figures[metric]:.4f}" if metric in figures else "" for metric in metrics]
            yield f"| {' | '.join(cells)} |"
    if summary.get("saved_in_fp32"):
        yield from ["", f"`model/` is in fp32, since {summary['saved_in_fp32']}."]
    if method.rollouts:
        yield from ["", "Those are of the answers that the model sampled."]
    for name, sentence in method.highlights.items():
        yield from ["", sentence.format(f"{final[name]:.1%}")]
    for change in task_changes(summary):
        yield from [
            "",
            f"{code(change.name)} on {counted(summary['eval']['rows'], 'row')}: {change.figures}. "
            f"The change is {change.in_words}.",
        ]
