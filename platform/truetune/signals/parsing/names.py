"""Maps trainers' names for metrics onto standard ones, such as `eval_loss` onto `val_loss`."""

import re
from collections.abc import Collection
from dataclasses import dataclass


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


VALIDATION = _set("val valid validation validating eval evaluation evaluating dev")
TEST = _set("test testing testset")
HELD_OUT = VALIDATION | TEST
PARALLELISM = _set("dp tp pp cp sp etp edp vpp fsdp hsdp parallel parallelism mesh expert experts")
TRAINING = _set("train training trainer trn tr")
MEANS = _set("avg average averaged mean epoch running smoothed overall ema")
# Words that leave a name's meaning as it is.
_GENERIC = _set(
    "step batch iter iteration lm total current curr cur reduced global main value metrics metric "
    "model language gpt token set"
)
NEUTRAL = _GENERIC | MEANS | TRAINING
# Those that make a loss one term among others.
TERMS = _set(
    "aux kl actor critic policy pg value reward z router moe balancing balance reg "
    "box cls dfl obj recon gen generator disc discriminator g d distill "
    "kd mtp contrastive best min max final"
)
QUALIFIERS = NEUTRAL | HELD_OUT | TERMS | _set("learning grad gradient elapsed")  # words that can start a label
FILLERS = _set("a an and at by for from got in is of on the to with was info debug done now new rank worker")

# Each with its rank, for a line that has several.
LOSSES = {"loss": 0, "losses": 0, "nll": 4, "ce": 4, "xent": 4}
HEADS = {
    **dict.fromkeys(["ppl", "perplexity"], "perplexity"),
    **dict.fromkeys(["acc", "accuracy"], "accuracy"),
    **dict.fromkeys(["lr", "learningrate"], "lr"),
    **dict.fromkeys(["gradnorm", "gradientnorm", "gnorm", "norm", "gradl2norm"], "grad_norm"),
    **dict.fromkeys(["step", "iter", "iteration", "itr", "it", "update", "numupdates", "batch", "batchidx"], "step"),
    **dict.fromkeys(["epoch", "ep"], "epoch"),
    "mfu": "mfu",
}
HELD_OUT_METRICS = frozenset(
    f"{split}_{name}" for split in ("val", "test") for name in ("loss", "accuracy", "perplexity", "reward")
)
MEASURES = HELD_OUT_METRICS | {"loss", "accuracy", "perplexity", "reward"}
KNOWN = {*MEASURES, "tokens_per_sec", "time_ms", "total_steps", *HEADS.values()}
SHORT = {"trl": ("train", "loss"), "tel": ("val", "loss"), "s": ("step",)}
RATE = re.compile(r"(?:tok(?:en)?s?(?:per)?s(?:ec(?:ond)?)?|tps|wps)(?:pergpu|gpu|perdevice|device)?|throughput")
DURATION = re.compile(
    r"(?:elapsed)?(?:dt|time|timeper(?:step|iter|iteration|batch)|(?:step|iter|iteration|batch)time)(?P<unit>ms|s|sec|seconds)?"
    r"|(?P<per>ms|s|sec)(?:per)?(?:step|batch|it|iter)"
)
MILLISECONDS = {"us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "secs": 1e3, "seconds": 1e3}
IGNORED_IN_HEADS = NEUTRAL | _set("sparse categorical binary top top1 loss optim optimizer")
AVERAGES = _set("avg average averaged mean")
_OF_REWARDS = AVERAGES | TRAINING | _set("reward rewards score total overall raw rollout env episode metrics")
_STEP_OF_TOTAL = re.compile(r"/(?:max|total)_(?:steps|iters)$")  # as in "global_step/max_steps": "20/60"
_OF_COUNTERS = _set("global current cur optimizer")
_WORD = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z]+[0-9]*|[0-9]+")


@dataclass(frozen=True)
class Meaning:
    """A number's standard name, and the factor that converts it to the standard unit."""

    name: str
    scale: float = 1
    rank: int = 0  # of several with one name, the lowest keeps it


def words_of(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def split_of(words: Collection[str], around: str = "") -> str:
    """Returns "test", "val", or "" for training: the split that the words name, or else `around`."""
    if not TEST.isdisjoint(words):
        return "test"
    if not VALIDATION.isdisjoint(words):  # a test set is evaluated too
        return "test" if around == "test" and not any(word.startswith(("val", "dev")) for word in words) else "val"
    return around if TRAINING.isdisjoint(words) else ""


def meaning_of(label: str, unit: str = "", split: str = "") -> Meaning | None:
    """Returns a label's standard meaning, or None if it has none. `split` is the one that the line is about."""
    words = words_of(_STEP_OF_TOTAL.sub("", label) if label.count("step") > 1 else label)
    if words in (["total", "steps"], ["total", "epochs"]):
        return Meaning("_".join(words))
    words = list(SHORT.get(label.lower(), words))
    if words[-1:] == ["steps"] and words[-2:-1] in (["current"], ["cur"], ["global"]):
        words[-1] = "step"
    split = split_of(words, split)
    is_val = bool(split)
    rest = [word for word in words if word not in HELD_OUT]
    prefix = f"{split}_" if is_val else ""
    core = "".join(word for word in rest if word not in NEUTRAL)
    # Training's curve is of single steps, and validation's is of means.
    unwanted = {"step", "batch"} if is_val else MEANS
    rank = 0 if unwanted.isdisjoint(words) else 2
    loss = (core.removesuffix("loss") or core).replace("crossentropy", "ce")
    if loss in LOSSES:
        if "loss" in words and "value" in words[: words.index("loss")]:  # unlike "loss value"
            return None
        return Meaning(f"{prefix}loss", 1, rank + LOSSES[loss] + ("lm" in words or "gpt" in words))
    # A bare `rewards` is a list of them, or their normalised form.
    if _OF_REWARDS.issuperset(rest) and ("reward" in rest or ("rewards" in rest and not AVERAGES.isdisjoint(rest))):
        return Meaning(f"{prefix}reward", 1, len(rest))
    head = HEADS.get("".join(word for word in rest if word not in IGNORED_IN_HEADS))
    if head in ("perplexity", "accuracy"):
        return Meaning(prefix + head, 0.01 if head == "accuracy" and unit == "%" else 1, rank)
    if head in ("lr", "grad_norm", "mfu") and not is_val:
        return Meaning(head, 1, rank)
    joined = "".join(word for word in rest if word not in TRAINING and word not in _OF_COUNTERS)
    head = HEADS.get(joined)
    if head in ("step", "epoch"):
        rank = 0 if "global" in words else 1 if "step" in words or head == "epoch" else 2 + ("batch" in words)
        # W&B's `_step` counts calls of its logger, and `ep` may be a number of experts.
        return Meaning(head, 1, 4 if label == "_step" else rank + (joined == "ep"))
    is_count = words[-1:] in (["tokens"], ["toks"])
    if not is_count and RATE.fullmatch(core.replace("second", "s") if "token" not in words else joined) and not is_val:
        return Meaning("tokens_per_sec", 1, rank) if core != "throughput" or "tok" in unit else None
    if (found := DURATION.fullmatch(joined)) and not is_val:
        usual = "s" if joined.endswith("time") and joined not in ("time", "elapsedtime") else ""
        scale = MILLISECONDS.get(found["unit"] or found["per"] or unit or usual)
        if scale and joined != "elapsedtime":
            return Meaning("time_ms", scale)
    return None


def own_name(label: str) -> str:
    """Returns the metric name for a label with no standard meaning: "Actor Loss" gives `actor_loss`."""
    return re.sub(r"[^\w/@.]+", "_", label).strip("_./").lower() if " " in label or "(" in label else label


def label_in(words: list[str], is_logfmt: bool) -> list[str]:
    """Returns those of the words before a number that make up its label.

    In prose, any word may qualify the next, as "actor" does "loss". Before `name=`, only a known one does.
    """
    kept = words[-1:]
    for word in reversed(words[-6:-1]):
        plain = word.lower().strip("()")
        is_verb = plain.endswith(("ed", "ing"))
        if plain not in QUALIFIERS and (is_logfmt or is_verb or plain in FILLERS or not plain.isalpha()):
            break
        kept.insert(0, word)
    return kept
