"""What the rounds of a sweep share: its trials, its folder and its display."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from truetune.job.grid import Trial, blaming
from truetune.preflight.inputs import Inputs, check_inputs
from truetune.preflight.memo import Memo
from truetune.runs.folder import RunFolder
from truetune.runs.sweeps import folder_of
from truetune.session.display import Display
from truetune.session.driver import with_store

LENGTH = ("train.epochs", "train.max_steps", "train.decay_steps")


@dataclass(frozen=True)
class Sweep:
    """A sweep that is under way. A trial's number is its index in `trials`."""

    trials: Sequence[Trial]  # the grid's trials, and then any others that earlier commands finished
    job_path: Path
    folder: RunFolder  # the job's output, which may hold a run too
    entry: dict[str, str]  # the sweep's id and name, for its trials' records
    display: Display
    memo: Memo

    @property
    def grid(self) -> list[int]:
        """The numbers of the trials that this command asks for."""
        return [number for number, trial in enumerate(self.trials) if not trial.is_earlier]

    def inputs(self, number: int) -> Inputs:
        """Returns the checked inputs of the trial with this number."""
        return trial_inputs(self.trials[number], self.job_path, self.memo)

    def family(self, number: int) -> object:
        """Returns a value that is equal for trials that begin with the same steps, and differ in their length."""
        inputs = self.inputs(number)
        if inputs.job.train.lr_scheduler not in ("wsd", "constant"):  # under the others, each rate follows from it
            return number
        return {key: value for key, value in inputs.identity.items() if key not in LENGTH}

    def relatives(self, number: int) -> list[RunFolder]:
        """Returns the folders of the other trials in a trial's family that have begun."""
        family = self.family(number)
        others = [other for other in self.grid if other != number and self.family(other) == family]
        folders = [folder_of(self.trials[other]) for other in others]
        return [folder for folder in folders if folder.record.exists()]

    def waves(self, numbers: list[int]) -> list[list[int]]:
        """Splits trials into groups to train one after another. A family's go one by one, the shortest first."""

        def length(number: int) -> tuple[int, int, int]:
            train = self.trials[number].job.train
            return train.max_steps or 0, train.epochs, -(train.decay_steps or 0)

        waves: dict[int, list[int]] = {}
        families = []
        for number in sorted(numbers, key=length):
            families.append(self.family(number))
            waves.setdefault(families.count(families[-1]), []).append(number)
        return [sorted(wave) for wave in waves.values()]


def trial_inputs(trial: Trial, job_path: Path, memo: Memo) -> Inputs:
    """Checks a trial's inputs. An error names the trial."""
    with blaming(trial):
        return check_inputs(with_store(trial.job)[0], job_path, memo)
