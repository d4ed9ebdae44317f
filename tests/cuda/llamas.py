"""Large Llamas built from a config, with random data: trained by Truetune, or by transformers and PEFT."""

import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from tests import core
from truetune import compat
from truetune.distributed.shards import rows_of
from truetune.kernels.transfer import to_device
from truetune.losses.objective import objective_class
from truetune.model.weights.loading import load_model
from truetune.model.weights.token_rows import make_room
from truetune.preflight.memory import MemoryEstimate

KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"tiny": (512, 128, 192, 2, 8), "1B": (128256, 2048, 8192, 16, 32), "8B": (128256, 4096, 14336, 32, 32)}
SHORTEST, LONGEST = 256, 768
_FOLDERS = tempfile.TemporaryDirectory()


def folder_of(shape, **changes):
    """A folder with a config and no weights."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
    sizes = dict(zip(KEYS, SHAPES[shape], strict=True)) | {"num_key_value_heads": 8} | changes
    LlamaConfig(**sizes, tie_word_embeddings=shape != "8B").save_pretrained(folder)
    return folder


def random_steps(shape, count, batch_size, packs=1, prefix=0, length=None):
    """Examples of random tokens and lengths, whose last two thirds are supervised."""
    draw, vocabulary = np.random.default_rng(0), SHAPES[shape][0]
    lengths = [length] * (count * batch_size) if length else draw.integers(SHORTEST, LONGEST, count * batch_size)
    encoded = [([*range(prefix), *draw.integers(0, vocabulary, n - prefix)], n // 3) for n in lengths]
    return core.steps_of(core.examples_of(encoded), batch_size, packs)


@contextmanager
def random_weights(device):
    """Has Truetune's loaders draw a model's weights on the device, where they would read its files."""

    def whole(base, dtype, once_built=None):
        assert once_built is None  # it is for 4-bit layers, which read the files
        torch.manual_seed(0)
        with device.torch_device:
            config = AutoConfig.from_pretrained(base.folder)
            return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")

    def own_rows(base, dtype, group):
        model = whole(base, dtype)
        make_room(model, base.trained_tokens)
        spans = {weight: rows_of(len(weight), group.rank, group.size) for weight in model.parameters()}
        return model, {weight: weight.data[rows.start : rows.stop] for weight, rows in spans.items()}

    with (
        # This patch comes first, so that sharded_loading is imported before `load_weights` is replaced.
        mock.patch("truetune.model.weights.sharded_loading._load_own_rows", own_rows),
        mock.patch("truetune.model.weights.loading.load_weights", whole),
    ):
        yield


def ours(config, device, warn=print):
    with random_weights(device):
        return core.trainer(config, device, warn)


def estimate(trainer, config, steps):
    """The bytes of tensors that `truetune check` would estimate for this trainer."""
    sizes = trainer.model.sizes
    memory = MemoryEstimate(
        sizes,
        replace(sizes, trainable=0) if config.teacher and not config.top_k else None,  # of the student's shape
        objective_class(config.objective_settings),
        "cuda",
        fused=False,
        frozen_bytes=trainer.device.dtype.itemsize,
        longest=config.longest,
        most_lengths=config.longest,
        pack_tokens=max(sum(len(each.tokens) for each in pack.examples) for step in steps for pack in step.packs),
        prefix=0,
        workers=trainer.model.placement.group.size,
        shard=config.shard,
        exact=config.train.exact,
        recomputed=sizes.layers if config.train.activation_checkpointing else 0,
        moment_bytes=4 if config.train.moments == "bf16" else 8,
        packs=config.packs_per_step,
        dropout=bool(config.lora and config.lora.dropout),
        plain=False,
        pair_bytes=0,
    )
    return memory.peak - memory.parts["process"]


def _flash_attention(module, query, key, value, _, scaling, cu_seq_lens_q, max_length_q, **__):
    """What transformers' `flash_attention_2` does with a packed batch, with the copy of that kernel in torch."""
    states = [each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value)]
    if not query.is_cuda:  # to try the benchmark itself
        examples = zip(*(each.transpose(0, 1).split(cu_seq_lens_q.diff().tolist(), 1) for each in states), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*each, is_causal=True, enable_gqa=True) for each in examples], 1).transpose(0, 1), None
    bounds = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return compat.varlen_attention(*states, *bounds, scale=scaling, window_size=(-1, 0)), None


AttentionInterface.register("peer", _flash_attention)
AttentionMaskInterface.register("peer", lambda **_: None)


def _patch_with_liger(model):
    """Gives the model Liger's norms, gates and fused loss. Returns the names that Liger would replace in transformers.

    Those are put back, since our own models in this process use the same module.
    """
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    before = dict(vars(modeling_llama))
    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model)
        return {name: value for name, value in vars(modeling_llama).items() if before.get(name) is not value}


class Peer:
    """transformers' model under PEFT: packed, with flash attention, fused AdamW and no cast of LoRA's input."""

    def __init__(self, config, device, liger=False):
        with random_weights(device):
            self.model = load_model(config.model, device, config.lora)
        self._library = {}
        if liger:
            self._library = _patch_with_liger(self.model.module)
        self.device, self.weights = device, list(self.model.trained.values())
        self.model.module.train().set_attn_implementation("peer")
        if config.train.activation_checkpointing:
            self.model.checkpoint_activations()
        self.optimizer = torch.optim.AdamW(self.weights, config.train.learning_rate, weight_decay=0, fused=True)

    def step(self, step):
        """Runs each pack as one micro-batch, and returns the loss."""
        losses = []
        with disable_input_dtype_casting(self.model.module), mock.patch.dict(vars(modeling_llama), self._library):
            for pack in step.packs:
                with self.device.autocast():
                    loss = self.model.module(**self._batch(pack.examples), num_items_in_batch=step.supervised).loss
                loss.backward()
                losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(sum(losses))

    def _batch(self, examples):
        lengths = [len(each.tokens) for each in examples]
        columns = {
            "input_ids": [each.tokens for each in examples],
            "labels": [np.where(each.supervised, each.tokens, -100) for each in examples],
            "position_ids": list(map(np.arange, lengths)),
        }
        batch = {name: np.concatenate(parts)[None] for name, parts in columns.items()}
        batch |= {"cu_seq_lens_q": np.cumsum([0, *lengths], dtype=np.int32)}
        batch |= {"attention_mask": np.ones((1, sum(lengths)), bool)}  # or transformers reads the positions
        tensors = {name: to_device(values, self.device.torch_device) for name, values in batch.items()}
        return tensors | {"max_length_q": max(lengths), "use_cache": False}
