"""What recording each visit's loss costs a step, and `truetune blame`'s peak memory on 1,000 and 10,000 rows.

python -m benchmarks.diagnosis_cost

The model is tiny, so that the rows' share of the time and the memory shows.
"""

import cProfile
import pstats
import shutil
import tempfile
from pathlib import Path

from benchmarks.whole_process import measure
from tests import sessions, tiny

RECORDING = {("trainer.py", "_example_losses"), ("visits.py", "add"), ("visits.py", "save")}


def figures(folder, size):
    job = tiny.write_job(
        folder, tiny.save_model(folder / "model"), tiny.rows(size), lora={"r": 2}, output=str(folder / "run")
    )
    session = sessions.begin(job)
    with cProfile.Profile() as profile:
        steps = len(sessions.train(session, 100))
        session.save()
    timed = pstats.Stats(profile).stats.items()
    recording = sum(each[3] for (file, _, name), each in timed if (Path(file).name, name) in RECORDING)
    sessions.train(session)
    session.finish()
    shutil.rmtree(folder / "run/checkpoints")  # so that there is one set of gradients
    first, second = (
        measure("truetune", "blame", folder / "run", "--prompt", "the", "--answer", x) for x in (" cat", " dog")
    )
    print(f"{size:,} rows: recording takes {1000 * recording / steps:.2f} ms a step.", end=" ")
    print(f"blame peaks at {first.peak_mib:.0f} MiB, and a second question takes {second.seconds:.1f} s.", flush=True)


if __name__ == "__main__":
    for rows in (1000, 10_000):
        with tempfile.TemporaryDirectory() as scratch, sessions.OPEN:
            figures(Path(scratch), rows)
