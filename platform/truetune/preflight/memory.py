"""A worker's peak memory, worked out from the models' shapes and the plan, and what would lower it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import psutil
import torch

from truetune.data.prefixes import shared_with_previous
from truetune.distributed.replicated import FEW_WEIGHTS
from truetune.kernels.table import processor
from truetune.losses.objective import Objective, objective_class
from truetune.model.forward.contract import CHUNK_LOGITS
from truetune.model.forward.obstacles import PLAIN, UNSHARED
from truetune.model.forward.packed import PREFIX_ALLOWANCE, micro_batch_tokens
from truetune.model.gpus import count_gpus, has_cuda, uses_gpu
from truetune.model.sampling.sampler import CACHE_GIB, GROUP_ROWS, cached_per_token
from truetune.model.weights import quantised
from truetune.model.weights.architecture import carried_weights
from truetune.model.weights.loading import Sizes
from truetune.threads import cores
from truetune.train.recomputing import fewest_recomputed

if TYPE_CHECKING:  # so that a GPU box with only torch can test the estimate
    from truetune.job.schema import Job
    from truetune.preflight.checked_data import CheckedData
    from truetune.preflight.model_info import ModelInfo

GIB = 2**30
PROCESS = {"cpu": 0.65 * GIB, "cuda": 0.8 * GIB}  # Python, torch and Ray; or CUDA's context
BESIDE_WORKERS = 2.5 * GIB  # the command and a private Ray
# A layer's traffic is the numbers that enter or leave its matrices. For each of those, it keeps about this many for
# its backward pass. The CPU's factors are fitted to measurements, and include memory that the allocator can't reuse.
# CUDA's were counted on a simulated GPU, not on a real one.
KEPT = 1.6
KEPT_FUSED = 1.05
KEPT_CUDA = 0.85
DROPOUT_MASKS = 0.24  # added on CUDA if LoRA has dropout
# Under activation checkpointing, this many layers' worth of activations are held at once.
LAYERS_AT_ONCE = 6
LAYERS_AT_ONCE_CUDA = 1
MOST_KEPT = 24 * GIB  # of activations, that `auto` is taken to keep on a GPU of unknown size
SCORE_BYTES = 8  # kept for each head and pair of tokens, if attention makes the whole matrix of scores
LORA_SHARE = 0.01  # LoRA's assumed size as a share of the model, when advising a job to use it


@dataclass(frozen=True)
class PackedBytes:
    """The bytes that a CPU keeps for each weight of a linear layer, in the copies that are packed for its matmul."""

    frozen: int = 0  # of the student, for the forward and the backward pass together
    trained: int = 0  # of the student, and only while it samples
    teacher: int = 0

    @staticmethod
    def of(job: "Job", info: "ModelInfo", longest: int) -> "PackedBytes":
        """Returns the sizes for a job on processors like this machine's."""
        from truetune.preflight.precision import expects_bf16_on_cpu  # it needs more than torch

        bf16 = expects_bf16_on_cpu(job)
        has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        packs_fp32 = has_vectors and not processor().startswith("Intel")  # any other processor uses torch's matmul
        if not (bf16 or packs_fp32) or _takes_plain_path(info, longest):
            return PackedBytes()

        def one_copy(model: "ModelInfo | None") -> int:
            if model is None or _takes_plain_path(model, longest):
                return 0
            return 2 if bf16 or model.config.dtype == torch.bfloat16 else 4

        # With AMX, torch's matmul reads one copy both ways round.
        copies = 1 if bf16 and torch.cpu.get_capabilities().get("amx_bf16") else 2
        trained = 2 if bf16 else 4
        samples = job.method.rollouts or job.train.samples or job.eval
        return PackedBytes(copies * one_copy(info), trained if samples else 0, one_copy(info.teacher))


def _takes_plain_path(model: "ModelInfo", longest: int) -> bool:
    obstacle = model.obstacle(longest)
    return obstacle is not None and obstacle.path == PLAIN


def _tower_numbers(info: "ModelInfo", data: "CheckedData") -> float:
    """Returns about how many numbers a trained vision tower keeps for a micro-batch with the longest example."""
    config = info.config
    tower = config.vision_config
    merged = getattr(config, "scale_factor", 0) or getattr(tower, "spatial_merge_size", 0)
    patches_per_token = (merged or getattr(config, "spatial_merge_size", 1)) ** 2
    if tokens := getattr(config, "mm_tokens_per_image", 0):
        patches_per_token = (tower.image_size // tower.patch_size) ** 2 / tokens
    traffic = sum(sum(weight.shape) for weight in carried_weights(info.module) if weight.ndim == 2)
    pack_tokens = data.training.tokens_per_step / data.training.packs_per_step
    return (
        KEPT
        * traffic
        * patches_per_token
        * max(data.longest, min(pack_tokens, micro_batch_tokens("cpu", True, info.sizes)))
    )


def _packed_weights(model: Sizes) -> int:
    """Returns how many of a model's weights a CPU can pack: the head's, and the linear layers' unless in 4 bits."""
    return model.vocabulary * model.width + (0 if model.is_quantised else model.linear)


@dataclass(frozen=True)
class MemoryEstimate:
    """Estimates a worker's peak memory. Its fields are all that the peak depends on, and `parts` does the sums."""

    student: Sizes
    teacher: Sizes | None  # if the workers hold it
    objective: type[Objective]
    device: str
    fused: bool  # whether the fused C kernels are used; a compiler is assumed
    frozen_bytes: int  # the size of one frozen weight, and of one activation
    longest: int  # the longest example's tokens
    most_lengths: int  # the 90th percentile of the examples' lengths
    pack_tokens: int
    prefix: int  # the longest prefix that examples of the first step share
    workers: int
    shard: bool
    exact: bool
    recomputed: int  # the layers that activation checkpointing computes again
    packs: int
    dropout: bool  # whether LoRA has dropout
    plain: bool  # whether the model is known to take the plain forward pass, which makes all logits at once
    pair_bytes: int  # what a layer keeps for each pair of an example's tokens
    sampled: float = 0  # the bytes of the sampler's key-value cache, if the model writes answers to learn or score
    moment_bytes: int = 8  # of both of AdamW's moments, for one weight
    chooses_recomputed: bool = False  # whether a worker will do so, by its GPU's memory
    is_on_policy: bool = False
    from_scratch: bool = False
    batch_size: int | None = None
    whole_logits: float = 0  # bytes, for a loss that needs all of an example's logits at once
    packed: PackedBytes = PackedBytes()
    keeps_start: bool = False  # whether it holds a copy of the trained weights from before step 1
    tower: float = 0  # the bytes of a trained vision tower's activations

    @staticmethod
    def of(job: "Job", info: "ModelInfo", data: "CheckedData") -> "MemoryEstimate":
        """Returns the estimate for a job. This machine's GPUs decide what the job leaves open."""
        gpus = count_gpus() if has_cuda() else 0
        plan = data.training
        on_gpu = uses_gpu(job.cluster.gpus_per_worker)
        room = gpus if on_gpu else cores() // job.cluster.cpus_per_worker
        usual = job.cluster.usual_workers(room, on_gpu, plan.packs_per_step)
        first = next(step for step in plan.steps() if step.packs)
        shared = np.concatenate([shared_with_previous(pack.marks) for pack in first.packs])
        obstacle = info.obstacle(data.longest)
        unshared = plan.tokens_per_step - (0 if obstacle else shared.sum())
        is_old = (
            on_gpu and bool(gpus) and torch.cuda.get_device_capability() < (8, 0)
        )  # with neither bf16 nor the flash kernel
        is_half = on_gpu and job.train.precision != "fp32"
        config = info.config.get_text_config()
        plain = _takes_plain_path(info, data.longest)
        # Attention's memory grows with the square of the length if it makes all scores, or if it needs a mask.
        has_mask = on_gpu and (is_old or not is_half) and (shared.any() or getattr(config, "sliding_window", None))
        has_mask = has_mask or any(hasattr(part, "sinks") for part in info.module.modules())
        if plain or getattr(config, "attn_logit_softcapping", None):
            pair_bytes = SCORE_BYTES * info.sizes.heads
        else:
            pair_bytes = 4 if has_mask else 0
        device = "cuda" if on_gpu else "cpu"
        per_pack = math.ceil(plan.batch_size / plan.packs_per_step) * job.method.answers_per_prompt
        cached_tokens = min(GROUP_ROWS[device], per_pack) * data.longest if job.method.rollouts else 0
        if job.eval:
            questions = data.tasks.questions
            longest_answered = max(len(each.prompt) for each in questions) + data.tasks.task.max_new_tokens
            cached_tokens = max(cached_tokens, min(GROUP_ROWS[device], len(questions)) * longest_answered)
        cached = cached_tokens * cached_per_token(info.module) * (2 if is_half else 4)
        checkpointing = job.train.activation_checkpointing
        return MemoryEstimate(
            info.sizes,
            info.teacher.sizes if info.teacher and not data.caches else None,
            objective=objective_class(job.objective_settings),
            device=device,
            fused=not on_gpu,
            frozen_bytes=2 if is_half else 4,
            longest=data.longest if job.method.rollouts else int(plan.examples.tokens.max()),
            most_lengths=int(np.percentile(plan.examples.lengths, 90, method="inverted_cdf")),
            pack_tokens=0
            if obstacle and obstacle.path != UNSHARED
            else math.ceil(1.25 * unshared / plan.packs_per_step),  # steps differ
            prefix=int(shared.max()),
            workers=job.cluster.fewest_workers if job.cluster.workers else usual,
            shard=job.cluster.shard,
            exact=job.train.exact,
            recomputed=info.sizes.layers if checkpointing is True else 0,
            chooses_recomputed=checkpointing == "auto" and on_gpu and info.module.supports_gradient_checkpointing,
            moment_bytes=4 if job.train.moments == "bf16" else 8,
            packs=plan.packs_per_step,
            dropout=bool(job.lora and job.lora.dropout),
            plain=plain,
            pair_bytes=pair_bytes,
            sampled=min((job.sampler.cache_gib or CACHE_GIB[device]) * GIB, cached),
            is_on_policy=bool(job.method.rollouts),
            from_scratch=job.model.from_scratch,
            batch_size=plan.batch_size,
            whole_logits=4 * data.whole_logit_copies * int(plan.examples.supervised.max()) * info.sizes.vocabulary,
            packed=PackedBytes() if on_gpu else PackedBytes.of(job, info, data.longest),
            keeps_start=job.method.needs_start_model,
            tower=_tower_numbers(info, data) * (2 if is_half else 4) if job.model.train_vision == "all" else 0,
        )

    @property
    def peaks(self) -> list[float]:
        """The peak for each number of layers that a worker could choose to compute again, if it is to choose."""
        if not self.chooses_recomputed:
            return []
        return [replace(self, recomputed=layers).peak for layers in range(self.student.layers + 1)]

    def on_gpu_of(self, memory: float | None) -> "MemoryEstimate":
        """Returns the estimate with the layers that a worker would compute again, given its GPU's bytes if known."""
        if not self.chooses_recomputed:
            return self
        if memory is not None:
            return replace(self, recomputed=fewest_recomputed(self.peaks, memory))
        choices = [replace(self, recomputed=layers) for layers in range(self.student.layers + 1)]
        return next((each for each in choices if each._activations() <= MOST_KEPT), choices[-1])

    @property
    def micro_batch_limit(self) -> int:
        """The limit on a micro-batch's tokens, where its examples share no prefix."""
        return micro_batch_tokens(self.device, self.fused, self.student)

    @property
    def parts(self) -> dict[str, float]:
        """The bytes at the peak, by what they hold: weights, activations and so on."""
        student = self.student
        shares = self.workers if self.shard else 1
        sum_bytes = 8 if self.exact else 4
        parts = {
            "weights": (self._frozen(student) + student.trainable * 4) / shares,
            "gradients and optimizer": student.trainable * (sum_bytes + self.moment_bytes) / shares,
            "activations": max(self._activations(), self.sampled + self._cast_for_sampling()),
            "process": PROCESS[self.device],
        }
        if packed := self._packed(parts["activations"]):
            parts["packed weights"] = packed
        if self.keeps_start:
            parts["weights at the start"] = student.trainable * 4 / shares
        if self.tower:
            parts["the vision tower"] = self.tower
        if self.whole_logits:
            parts["the loss's logits"] = self.whole_logits
        if self.teacher:
            parts["teacher"] = self._frozen(replace(self.teacher, trainable=0)) / shares + self._gathered(self.teacher)
        parts["weights"] += self._gathered(student)
        parts["gradients and optimizer"] += self._waiting_gradients()
        return parts

    def _waiting_gradients(self) -> float:
        """Returns the bytes of the gradients that wait to be added to the sum. A large model's are added early."""
        student = self.student
        if self.shard:  # `_gathered` counts them
            return 0
        if student.trainable <= FEW_WEIGHTS:
            return 4 * student.trainable
        return 10 * student.vocabulary * student.width if student.trains_every_weight else 0

    def _cast_for_sampling(self) -> float:
        """Returns the bytes of the trained weights' copies in 16 bits, which a GPU keeps while it samples."""
        return 2 * self.student.trainable if self.sampled and self.frozen_bytes == 2 and not self.shard else 0

    def _packed(self, activations: float) -> float:
        """Returns the bytes that packed weights add to the peak. A sharded worker keeps none."""
        if self.shard:
            return 0
        of_teacher = self.packed.teacher * _packed_weights(self.teacher) if self.teacher else 0
        if not self.student.trains_every_weight:
            return of_teacher + self.packed.frozen * _packed_weights(self.student)
        # Trained weights are packed only for the sampler, which runs while no activations are kept.
        sampling = self.packed.trained * _packed_weights(self.student) + self.sampled
        return of_teacher + max(0, sampling - activations)

    def _frozen(self, model: Sizes) -> float:
        """Returns the bytes of a model's frozen weights. A 4-bit model also holds one layer's worth dequantised."""
        dense = (model.total - model.trainable) * self.frozen_bytes
        if not model.is_quantised:
            return dense
        return dense + (model.linear + model.experts) * (quantised.BYTES - self.frozen_bytes * (1 - 1 / model.layers))

    def _activations(self) -> float:
        """Returns the bytes that the largest micro-batch keeps for its backward pass, plus those of its logits."""
        student = self.student
        on_gpu = self.device == "cuda"
        limit = self.micro_batch_limit + PREFIX_ALLOWANCE * self.prefix
        tokens = self.longest if self.plain else max(self.longest, min(self.pack_tokens, limit))
        # The kept layers are the last ones, which are freed before the first layer is computed again.
        at_once = min(self.recomputed, LAYERS_AT_ONCE_CUDA if on_gpu else LAYERS_AT_ONCE)
        layers = max(student.layers - self.recomputed, at_once)
        numbers = self._kept_per_traffic() * student.traffic * layers / student.layers  # for each token
        numbers += self.recomputed * student.width  # each such layer's input
        kept = tokens * (numbers * self.frozen_bytes + layers * self.pair_bytes * self.longest)
        kept += student.copied * self.frozen_bytes * layers / student.layers
        chunk = min(CHUNK_LOGITS[self.device] * self.objective.chunk_scale, tokens * student.vocabulary)
        whole = tokens * student.vocabulary * 8 if self.plain else 0
        is_in_place = on_gpu and self.objective.is_one_kernel and not self.plain
        return kept + whole + chunk * (self.frozen_bytes if is_in_place else 4 * self.objective.logit_copies)

    def _kept_per_traffic(self) -> float:
        """Returns how many numbers a layer keeps for each that enters or leaves its matrices."""
        if self.plain:
            return KEPT
        if self.device == "cuda":
            return KEPT_CUDA + DROPOUT_MASKS if self.dropout else KEPT_CUDA
        return KEPT_FUSED if self.fused else KEPT

    @property
    def peak(self) -> float:
        """A worker's peak memory, in bytes."""
        return sum(self.parts.values())

    def room(self) -> float | None:
        """Returns the bytes that each worker has on this machine, or None if the job is for GPUs and it has none."""
        if self.device == "cpu":
            return max(0, psutil.virtual_memory().total - BESIDE_WORKERS) / self.workers
        return torch.cuda.get_device_properties(0).total_memory if has_cuda() else None

    def remedies(self) -> list[tuple[str, float]]:
        """Returns each override that would save over 5% of the peak, with the peak after it. The lowest comes first."""
        peaks = [(change, after.peak) for change, after in self._changes()]
        return sorted((each for each in peaks if each[1] < 0.95 * self.peak), key=lambda each: each[1])

    def advice(self) -> str | None:
        """Returns what to tell a user whose worker has run out of memory, if some change would help."""
        same: list[str] = []  # the changes with which the same run can resume
        other: list[str] = []
        for change, peak in self.remedies():
            is_free_cache = change.startswith("sampler.") and not self.is_on_policy
            if is_free_cache or change.startswith(("cluster.", "train.activation_checkpointing")):
                same.append(f"{change} ({peak / GIB:.1f} GiB)")
            else:
                other.append(f"{change} ({peak / GIB:.1f} GiB)")
        if self.device == "cpu" and self.workers > 1:
            same.append("a lower cluster.workers")
        ways = {"Carry on with": same, "Start again in another output with": other}
        advice = " ".join(f"{way} {', or '.join(changes)}." for way, changes in ways.items() if changes)
        return advice and f"A worker needs about {self.peak / GIB:.1f} GiB. {advice}"

    def _changes(self) -> Iterator[tuple[str, "MemoryEstimate"]]:
        """Yields each override that might save memory, with the estimate that it would give."""
        if self.student.trains_every_weight and not self.from_scratch:
            total = self.student.total
            added = int(total * LORA_SHARE)
            adapted = replace(self.student, total=total + added, trainable=added)
            yield "lora.r=16", replace(self, student=adapted)
        if not (self.shard or self.from_scratch):
            with_lora = "lora.r=16 " if self.student.trains_every_weight else ""
            student = adapted if with_lora else self.student
            yield f"{with_lora}model.quantize=nf4", replace(self, student=replace(student, is_quantised=True))
        if self.teacher and not self.shard:
            yield "distill.teacher.quantize=nf4", replace(self, teacher=replace(self.teacher, is_quantised=True))
        workers = max(2, 2 * self.workers if self.shard else self.workers)
        if not any(model and model.is_quantised for model in (self.student, self.teacher)):
            yield f"cluster.shard=true cluster.workers={workers}", replace(self, shard=True, workers=workers)
        yield "train.activation_checkpointing=true", replace(self, recomputed=self.student.layers)
        yield "train.moments=bf16", replace(self, moment_bytes=4)
        if self.sampled > GIB:
            half = math.ceil(self.sampled / 2 / GIB)
            yield f"sampler.cache_gib={half}", replace(self, sampled=half * GIB)
        if not self.is_on_policy:
            yield "distill.top_k=64", replace(self, teacher=None)
            shorter = replace(self, longest=self.most_lengths)
            yield f"data.max_seq_len={self.most_lengths} data.overlength=exclude", shorter
        limit = self.micro_batch_limit
        # Use enough packs that each is half a micro-batch, or half its present size, but no more than there are
        # examples.
        packs = min(2 * max(1, math.ceil(self.pack_tokens / limit)) * self.packs, self.batch_size or 2**31)
        yield f"train.packs_per_step={packs}", replace(self, pack_tokens=self.pack_tokens * self.packs // packs)
        if self.device == "cuda":
            yield "train.precision=fp16", replace(self, frozen_bytes=2)

    def _gathered(self, model: Sizes) -> float:
        """Returns the bytes of the weights that a sharded worker holds whole at once: the embeddings and two layers."""
        is_trained = model.trains_every_weight
        if not self.shard:
            return 0
        if self.device == "cpu":
            return (model.vocabulary * model.width + 2 * model.total / model.layers) * (12 if is_trained else 4)
        layers = 2 * (model.total - model.carried - model.ends) / model.layers * self.frozen_bytes
        return (self.frozen_bytes * model.ends + layers) * (2 if is_trained else 1)
