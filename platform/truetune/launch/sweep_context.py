"""What the rounds of a sweep share: its trials, its folder and its display."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from truetune.job.grid import Trial, blaming
from truetune.preflight.inputs import Inputs, check_inputs
from truetune.preflight.memo import Memo
from truetune.runs.folder import RunFolder
from truetune.session.display import Display
from truetune.session.driver import with_store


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


def trial_inputs(trial: Trial, job_path: Path, memo: Memo) -> Inputs:
    """Checks a trial's inputs. An error names the trial."""
    with blaming(trial):
        return check_inputs(with_store(trial.job)[0], job_path, memo)
