"""The leading worker's answers to the sample prompts, as events."""

from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.errors import first_line
from truetune.launch.worker.config import WorkerConfig
from truetune.model.device import Device
from truetune.model.loading import LoadedModel
from truetune.model.sampler import answer, answering
from truetune.runs.event_log import EventLog

SHOWN = 2000  # characters of a prompt's end, and of a target's start


def log_answers(config: WorkerConfig, loaded: LoadedModel, device: Device, log: EventLog, when: str) -> None:
    """A sharded model would need every worker for each token, so it gives none."""
    if loaded.sharded or not config.samples:
        return
    try:
        tokenizer = load_tokenizer(config.base)
        with answering(loaded.model), device.autocast():
            for sample in config.samples:
                output = answer(loaded.model, sample.prompt, stop_ids(tokenizer), sample.room)
                prompt, target, said = map(tokenizer.decode, (sample.prompt, sample.target, output))
                prompt = sample.question or prompt
                prompt = "…" * (len(prompt) > SHOWN) + prompt[-SHOWN:]
                log.write(
                    "model", "inference", when=when, id=sample.id, prompt=prompt, target=target[:SHOWN], output=said
                )
    except Exception as error:  # no run is lost for the sake of its samples
        log.write("model", "warning", message=f"The model gave no sample answers ({first_line(error)}).")
