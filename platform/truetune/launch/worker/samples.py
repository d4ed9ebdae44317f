"""The leading worker's answers to the sample prompts, as events."""

from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.errors import first_line
from truetune.launch.worker.config import WorkerConfig
from truetune.model.sampler import eager_attention, sample
from truetune.runs.event_log import EventLog
from truetune.train.trainer import Trainer

SHOWN = 2000  # characters of a prompt's end, and of a target's start


def log_samples(config: WorkerConfig, trainer: Trainer, log: EventLog, when: str) -> None:
    """Logs the model's answers. A sharded model would need every worker for each token, so it gives none."""
    if config.trainer.shard or not config.samples:
        return
    try:
        tokenizer, module = load_tokenizer(config.trainer.model), trainer.model.module
        with eager_attention(module), trainer.device.autocast():
            for each in config.samples:
                tokens = sample(module, each.prompt, stop_ids(tokenizer), each.room)
                prompt, target, output = map(tokenizer.decode, (each.prompt, each.target, tokens))
                prompt = each.question or prompt
                texts = {"prompt": "…" * (len(prompt) > SHOWN) + prompt[-SHOWN:], "target": target[:SHOWN]}
                log.write("model", "inference", when=when, id=each.id, **texts, output=output)
    except Exception as error:  # no run is lost for the sake of its samples
        log.warn(f"The model gave no sample answers ({first_line(error)}).", "model")
