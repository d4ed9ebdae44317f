"""The leading worker's answers to the sample prompts, as events."""

from truetune.data.tokenizer import load_tokenizer, stop_ids
from truetune.engine.answers import answer, answering
from truetune.engine.device import Device
from truetune.engine.model import Network
from truetune.errors import first_line
from truetune.launch.assignment import Assignment
from truetune.runs.event_log import EventLog

SHOWN = 2000  # characters of a prompt's end, and of a target's start


def log_answers(assignment: Assignment, network: Network, device: Device, log: EventLog, when: str) -> None:
    """A sharded model would need every worker for each token, so it gives none."""
    if network.sharded or not assignment.samples:
        return
    try:
        tokenizer = load_tokenizer(assignment.base)
        with answering(network.model), device.autocast():
            for sample in assignment.samples:
                output = answer(network.model, sample.prompt, stop_ids(tokenizer), sample.room)
                prompt, target, said = map(tokenizer.decode, (sample.prompt, sample.target, output))
                prompt = sample.question or prompt
                prompt = "…" * (len(prompt) > SHOWN) + prompt[-SHOWN:]
                log.write(
                    "model", "inference", when=when, id=sample.id, prompt=prompt, target=target[:SHOWN], output=said
                )
    except Exception as error:  # no run is lost for the sake of its samples
        log.write("model", "warning", message=f"The model gave no sample answers ({first_line(error)}).")
