"""Maps trainers' names for metrics onto standard ones, such as `eval_loss` onto `val_loss`."""

import re
from dataclasses import dataclass


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


VALIDATION = _set("val valid validation validating eval evaluation evaluating dev test testing")
TRAINING = _set("train training trainer trn tr")
MEANS = _set("avg average averaged mean epoch running smoothed overall ema")
# Words that leave a name's meaning as it is.
_GENERIC = _set(
    "step batch iter iteration lm total current curr cur reduced global main value metrics metric "
    "model language token set"
)
NEUTRAL = _GENERIC | MEANS | TRAINING
# Those that make a loss one term among others.
TERMS = _set(
    "aux kl actor critic policy pg value reward z router moe balancing balance reg "
    "box cls dfl obj recon gen generator disc discriminator g d distill "
    "kd mtp contrastive best min max final"
)
QUALIFIERS = NEUTRAL | VALIDATION | TERMS | _set("learning grad gradient elapsed")  # words that can start a label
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
SHORT = {"trl": ("train", "loss"), "tel": ("test", "loss"), "s": ("step",)}
RATE = re.compile(r"(?:tok(?:en)?s?(?:per)?s(?:ec(?:ond)?)?|tps|wps)(?:pergpu|gpu|perdevice|device)?|throughput")
DURATION = re.compile(
    r"(?:elapsed)?(?:dt|time|timeper(?:step|iter|iteration|batch)|(?:step|iter|iteration|batch)time)(?P<unit>ms|s|sec|seconds)?"
    r"|(?P<per>ms|s|sec)(?:per)?(?:step|batch|it|iter)"
)
MILLISECONDS = {"us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "secs": 1e3, "seconds": 1e3}
IGNORED_IN_HEADS = NEUTRAL | _set("sparse categorical binary top top1 loss optim optimizer")
_WORD = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z]+[0-9]*|[0-9]+")


@dataclass(frozen=True)
class Meaning:
    """A number's standard name, and the factor that converts it to the standard unit."""

    name: str
    scale: float = 1
    rank: int = 0  # of several with one name, the lowest keeps it


def words_of(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def meaning_of(label: str, unit: str = "", validating: bool = False) -> Meaning | None:
    """Returns a label's standard meaning, or None if it has none. `validating` says the line is about validation."""
    words = words_of(label)
    if words == ["total", "steps"]:
        return Meaning("total_steps")
    words = list(SHORT.get(label.lower(), words))
    is_val = not VALIDATION.isdisjoint(words) or (validating and TRAINING.isdisjoint(words))
    prefix, rest = "val_" * is_val, [word for word in words if word not in VALIDATION]
    core = "".join(word for word in rest if word not in NEUTRAL)
    rank = 2 * (not MEANS.isdisjoint(words)) + 3 * ("test" in words)
    loss = (core.removesuffix("loss") or core).replace("crossentropy", "ce")
    if loss in LOSSES:
        if "loss" in words and "value" in words[: words.index("loss")]:  # unlike "loss value"
            return None
        return Meaning(f"{prefix}loss", 1, rank + LOSSES[loss] + ("lm" in words))
    head = HEADS.get("".join(word for word in rest if word not in IGNORED_IN_HEADS))
    if head in ("perplexity", "accuracy"):
        return Meaning(prefix + head, 0.01 if head == "accuracy" and unit == "%" else 1, rank)
    if head in ("lr", "grad_norm", "mfu") and not is_val:
        return Meaning(head, 1, rank)
    joined = "".join(word for word in rest if word not in TRAINING and word not in ("global", "current", "optimizer"))
    head = HEADS.get(joined)
    if head in ("step", "epoch"):
        rank = 0 if "global" in words else 1 if "step" in words or head == "epoch" else 2 + ("batch" in words)
        return Meaning(head, 1, rank)
    if RATE.fullmatch(core.replace("second", "s") if "token" not in words else joined) and not is_val:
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
