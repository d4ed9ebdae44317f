"""Opens the MODEL of `generate` or `serve`: first how it is to be asked, and then its weights."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from truetune.data.prompting import Prompting
from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.data.tokenize.row_tokenizer import RowTokenizer
from truetune.errors import refusing_model
from truetune.evaluation.task import Task
from truetune.export.assets import own_stops
from truetune.job.model_files import ModelFiles
from truetune.preflight.candidates import saved_prompting
from truetune.preflight.named_models import find_named

if TYPE_CHECKING:
    from truetune.model.sampling.contract import Sampler


@dataclass(frozen=True)
class OpenedModel:
    files: ModelFiles
    task: Task  # with no limit on an answer but the model's context
    prompting: Prompting

    @staticmethod
    def of(name: str, trust_remote_code: bool, copies: ExitStack) -> "OpenedModel":
        """Reads all but the weights. `copies` keeps the temporary folder of an adapter that has to be merged."""
        files = find_named(name, trust_remote_code, copies)
        from transformers import AutoConfig

        with refusing_model(f"MODEL: {name}", f"MODEL: {name} can't be loaded", "Name another."):
            tokenizer = load_tokenizer(files)
            config = AutoConfig.from_pretrained(files.folder, trust_remote_code=files.trust_remote_code)
            context = getattr(config.get_text_config(), "max_position_embeddings", None)
            of_rows = RowTokenizer.of(tokenizer, config.get_text_config().vocab_size, context or sys.maxsize, files)
        prompting = saved_prompting(name, files) or Prompting(chat=bool(of_rows.template))
        stops = tuple(dict.fromkeys([*stop_ids(tokenizer), *own_stops(files, config)]))
        return OpenedModel(files, Task(of_rows, stops, context, sys.maxsize), prompting)

    def load(self, sees: bool, is_fast: bool, warn: Callable[[str], object] = print) -> "Sampler":
        """Loads the weights. The fast path repays its parity check only over several prompts."""
        from truetune.model.device import NO_KERNELS, configure_torch, inference_device
        from truetune.model.forward.contract import EagerForward
        from truetune.model.gpus import uses_gpu
        from truetune.model.inference import checked_forward
        from truetune.model.sampling.sampler import ModelSampler
        from truetune.model.vision.sight import Sight
        from truetune.model.weights.loading import load_model
        from truetune.threads import cores

        device, _ = inference_device(uses_gpu()) if is_fast else inference_device(uses_gpu(), NO_KERNELS)
        if is_fast:
            configure_torch(device, cores(), exact=True)
        model = load_model(self.files, device, frozen=True)
        if sees:
            model = replace(model, sight=Sight.of(model.module, self.files))
        if not is_fast:
            return ModelSampler(model, EagerForward(model.module, device, model.sight))
        return ModelSampler(model, checked_forward(model, device, warn))
