"""Hands a run's LoRA adapter, as it is at each step, to the vLLM server that samples for the run."""

import hashlib
import json
import threading
from dataclasses import dataclass, field
from typing import Any

from safetensors.torch import save

from truetune.distributed.shards import whole
from truetune.evaluation.vllm import ServedAdapter, VllmServer
from truetune.export.merge.adapters import CONFIG, WEIGHTS
from truetune.model.weights.loading import LoadedModel
from truetune.model.weights.lora import stored_name
from truetune.storage.location import Location


@dataclass
class ServedPolicy:
    """An adapter is named by its bytes. It is written and loaded only when a request finds that the server lacks it."""

    model: LoadedModel
    server: VllmServer
    folder: Location  # which the server sees too
    _loaded: str | None = None
    _guard: Any = field(default_factory=threading.Lock)

    def __call__(self) -> ServedAdapter:
        """Returns the adapter with the present weights. Every worker calls it, since they may be sharded."""
        weights = save({stored_name(name): whole(each).detach().cpu() for name, each in self.model.trained.items()})
        name = f"truetune-{hashlib.sha256(weights).hexdigest()[:16]}"
        if name != self._loaded:
            self.close()

        def path() -> str:
            with self._guard:
                if self._loaded != name:
                    (self.folder / name / CONFIG).write_atomically(self._config(), shared=True)
                    (self.folder / name / WEIGHTS).write_atomically(weights, shared=True)
                    self._loaded = name
            return str(self.folder / name)

        return ServedAdapter(name, path)

    def close(self) -> None:
        """Takes the last adapter that this worker has loaded out of the server, and deletes its files."""
        if name := self._loaded:
            self._loaded = None
            self.server.unload(name)
            (self.folder / name).remove_tree()

    def _config(self) -> bytes:
        adapter: Any = self.model.adapter
        config = adapter.peft_config["default"]
        settings = {name: getattr(config, name) for name in ("r", "lora_alpha", "use_rslora")}
        return json.dumps(settings | {"peft_type": "LORA", "target_modules": sorted(config.target_modules)}).encode()
