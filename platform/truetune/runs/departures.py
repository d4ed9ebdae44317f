"""Where a Session's caller has departed from the job, by a loss, examples or a rate of its own.

Such a run is not the one that its job names. So its record says how it differs, and no command takes it for that run.
"""

from truetune.errors import InputError
from truetune.runs.folder import RunFolder
from truetune.runs.record import Departure, RunRecord, read_record, write_record

WORDS = {
    "loss": "its own loss from step {}",
    "examples": "its own examples from step {}",
    "accumulation": "several backward passes in a step from step {}",
    "rate": "its own learning rate from step {}",
    "end": "an early end after step {}",
}


def describe_departures(record: RunRecord) -> str:
    """Returns a sentence on how the program that drove a run departed from the run's job."""
    firsts = {each.what: each for each in reversed(record.departures)}
    ways = [WORDS[what].format(firsts[what].step) for what in WORDS if what in firsts]
    return f"A program drove this run through a Session, with {', and '.join(ways)}."


def refuse_departed(folder: RunFolder, record: RunRecord, fix: str) -> None:
    """Raises if the run is not what its job alone would make."""
    if record.departures:
        raise InputError(f"{folder.path}: its job alone doesn't make this model. {describe_departures(record)} {fix}")


class Departures:
    """Records the departures of a run that a Session has opened after the step `done`. Only one worker `writes`."""

    def __init__(self, folder: RunFolder, recorded: list[Departure], done: int, writes: bool) -> None:
        self._folder, self._done, self._writes = folder, done, writes
        # Steps after the checkpoint are taken again, and a run that is open again hasn't ended.
        self._all = [each for each in recorded if each.step <= done and each.what != "end"]
        # A program may change its loss right after a checkpoint, and then do so again on the resume.
        self._next_losses = {each.pin for each in recorded if each.what == "loss" and each.step == done + 1}
        if self._all != recorded:
            self._write()

    def note(self, departure: Departure) -> None:
        """Records what a step has done, if that is the first of its kind. Every step tells it its loss."""
        if departure.what == "loss":
            used = self._losses_before(departure.step)
            is_news = departure.pin not in used and len(used) < 2 and (bool(used) or departure.pin is not None)
        else:
            is_news = all(each.what != departure.what for each in self._all)
        if is_news:
            self._all.append(departure)
            self._write()

    def check_loss(self, pin: str | None, step: int) -> None:
        """Raises if a run that has had one loss until its checkpoint is resumed with another. None is the job's own.

        A run that has had two belongs to a program that changes its loss on purpose, so it isn't checked.
        """
        used = self._losses_before(step)
        if step != self._done + 1 or len(used) != 1 or pin in used | self._next_losses:
            return
        was, now = (f"a function whose hash is {each[:12]}" if each else "the job's own" for each in (*used, pin))
        raise InputError(
            f"loss: until step {self._done} of {self._folder.path} it was {was}, and now it is {now}. "
            "Pass the same loss, with the same constants, to carry on with that run. For a new run, set another "
            "output. To change the loss in mid-run, open the Session with change_loss=True."
        )

    def _losses_before(self, step: int) -> set[str | None]:
        """Returns the pins of the first two losses that the run has had."""
        losses = [each for each in self._all if each.what == "loss"]
        began_with_the_jobs = step > 1 and all(each.step > 1 for each in losses)
        return {each.pin for each in losses} | ({None} if began_with_the_jobs else set())

    def _write(self) -> None:
        if self._writes:
            write_record(self._folder, read_record(self._folder), departures=self._all)
