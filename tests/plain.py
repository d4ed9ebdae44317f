"""The plain loop that Truetune's numbers are held against. It shares no code with Truetune."""

import math

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def encode(folder, rows):
    """(tokens, prompt length) for each row."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = [[tokenizer.encode(row[name], add_special_tokens=False) for name in ("prompt", "target")] for row in rows]
    return [([*prompt, *target, tokenizer.eos_token_id], len(prompt)) for prompt, target in pairs]


def score(model, examples):
    """The mean loss and the accuracy over supervised tokens, one example at a time."""
    logits = supervised_logits(model, examples)
    targets = torch.tensor([token for tokens, start in examples for token in tokens[start:]])
    return F.cross_entropy(logits, targets), (logits.argmax(-1) == targets).double().mean().item()


def supervised_logits(model, examples):
    return torch.cat([model(torch.tensor([tokens])).logits[0, start - 1 : -1] for tokens, start in examples])


def distil(logits, taught, targets, temperature=2.0, alpha=0.7, top_k=None):
    """The loss and its terms. With `top_k`, the tokens outside the teacher's top k count as one."""
    shared = min(logits.shape[-1], taught.shape[-1])
    q, p = (F.softmax(each[:, :shared].double() / temperature, -1) for each in (logits, taught))
    terms = {"teacher_agreement": (q.argmax(-1) == p.argmax(-1)).double().mean()}
    if top_k:
        ids = p.topk(top_k).indices
        q, p = (torch.cat([top := each.gather(1, ids), 1 - top.sum(1, keepdim=True)], 1) for each in (q, p))
        terms["top_k_mass"] = 1 - p[:, -1].mean()
    kl, ce = (p * (p / q).log()).sum(-1).mean(), F.cross_entropy(logits, targets)
    terms |= {"kl_loss": kl, "ce_loss": ce, "teacher_loss": F.cross_entropy(taught, targets)}
    return alpha * temperature**2 * kl + (1 - alpha) * ce, {name: term.item() for name, term in terms.items()}


def distilled_from(teacher, **settings):
    """A `loss_of` for `train`."""

    def loss_of(model, examples):
        with torch.no_grad():
            taught = supervised_logits(teacher.eval(), examples)
        targets = torch.tensor([token for tokens, start in examples for token in tokens[start:]])
        return distil(supervised_logits(model, examples), taught, targets, **settings)

    return loss_of


def rate(step, steps, learning_rate, lr_scheduler="cosine", warmup_steps=100, lr_min_factor=0.1, warmup_ratio=None):
    i, w, floor = step - 1, min(warmup_steps, max(1, steps // 5)), learning_rate * lr_min_factor
    w = w if warmup_ratio is None else math.ceil(steps * warmup_ratio)
    if i < w:
        return learning_rate * (i + 1) / w
    x = (i - w) / max(1, steps - w)
    shape = {"cosine": 0.5 + 0.5 * math.cos(math.pi * x), "linear": 1 - x, "constant": 1}[lr_scheduler]
    return floor + (learning_rate - floor) * shape


def train(
    model,
    examples,
    batch_size,
    epochs=1,
    weight_decay=0.0,
    max_grad_norm=1.0,
    loss_of=None,
    betas=(0.9, 0.999),
    weight_decay_on="matrices",
    **schedule,
):
    """Trains in file order. Returns each step's loss, gradient norm and learning rate."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = {True: [], False: []}
    for name, weight in (each for each in model.named_parameters() if each[1].requires_grad):
        groups[weight_decay_on == "all" or not ("norm" in name or "ln_" in name or "bias" in name)].append(weight)
    groups = [{"params": some, "weight_decay": weight_decay * decays} for decays, some in groups.items()]
    optimizer = torch.optim.AdamW(groups, betas=betas)
    batches = [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)] * epochs
    steps = []
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        loss, terms = loss_of(model, batch) if loss_of else (score(model, batch)[0], {})
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, max_grad_norm or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = lr = rate(step, len(batches), **schedule)
        optimizer.step()
        steps.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": lr} | terms)
    return steps


def generate(model, prompt, most, stops):
    """transformers' greedy answer to one prompt."""
    inputs = torch.tensor([list(prompt)])
    options = {"max_new_tokens": most, "eos_token_id": list(stops) or None, "pad_token_id": 0, "do_sample": False}
    model.generation_config.eos_token_id = None
    return model.eval().generate(inputs, attention_mask=torch.ones_like(inputs), **options)[0, len(prompt) :].tolist()


def distillation_figures(outputs, teacher, targets, transform, temperature, alpha):
    """Returns what the distillation kernel should, and the gradient that it should leave, by autograd in fp64."""
    leaf, teacher, targets = outputs.double().cpu().requires_grad_(), teacher.double().cpu(), targets.cpu()
    logits = leaf * transform.scale
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    ours, theirs = (each[:, : min(logits.shape[1], teacher.shape[1])] / temperature for each in (logits, teacher))
    divergence = torch.nn.functional.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="none").sum(-1)
    loss, teachers_loss = (torch.nn.functional.cross_entropy(x, targets, reduction="none") for x in (logits, teacher))
    (alpha * temperature**2 * divergence + (1 - alpha) * loss).sum().backward()
    hits = logits.argmax(-1) == targets, ours.argmax(-1) == theirs.argmax(-1)
    return torch.stack([loss, divergence, teachers_loss, *hits]).detach(), leaf.grad
