"""The API with Ray: a trainer inside a user's TorchTrainer function, and a job run from Python."""

import json
import os
import subprocess
import sys

import pytest

from tests import tiny
from tests.commands import HUNG, ROOT
from tests.finished import Run, read_json
from truetune import InputError, run_job

PROGRAM = """
import json, sys
import ray.train.torch
from truetune import DistillationTrainer

def train(rank=0, workers=1, wrap=lambda model: model):
    from tests.api.modules import Bigram, pairs, weights

    student = Bigram(dropout=0.3, seed=rank)  # each worker starts from other weights
    settings = {"gradient_accumulation_steps": 4 // workers, "epochs": 2, "learning_rate": 0.05}
    trainer = DistillationTrainer(wrap(student), Bigram(16, seed=9), **settings)
    # The second worker has fewer batches, and none in an epoch's last step or in validation.
    summary = trainer.train(pairs(9)[rank::workers], pairs(1, seed=1)[rank::workers])
    return summary["total_steps"], summary["initial_val"], summary["final_val"], weights(student).tolist()

def work():
    context = ray.train.get_context()
    outcome = train(context.get_world_rank(), context.get_world_size(), ray.train.torch.prepare_model)
    with open(f"{folder}/{context.get_world_rank()}.json", "w") as file:
        json.dump(outcome, file)

root, folder = sys.argv[1:]
ray.init(runtime_env={"env_vars": {"PYTHONPATH": root}})
scaling, storage = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=folder)
ray.train.torch.TorchTrainer(work, scaling_config=scaling, run_config=storage).fit()
sys.path.append(root)
with open(f"{folder}/alone.json", "w") as file:
    json.dump(train(), file)
"""


@pytest.mark.slow
def test_two_workers_of_a_torch_trainer_give_the_bytes_of_one_process(cluster, tmp_path):
    command = [sys.executable, "-c", PROGRAM, ROOT, tmp_path]
    done = subprocess.run(command, env=os.environ | cluster, capture_output=True, text=True, timeout=HUNG)
    assert done.returncode == 0, done.stderr
    first, second, alone = (json.loads((tmp_path / f"{name}.json").read_text()) for name in (0, 1, "alone"))
    assert first == second == alone
    assert alone[0] == 6
    assert alone[1] != alone[2]


def test_run_job_returns_the_summary_and_raises_the_commands_message(lora_run, capsys):
    assert run_job(lora_run.job, "mlflow.registered_model=tiny") == read_json(lora_run.folder / "summary.json")
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"^\S+: holds a run of another job: train\.seed was 0 and is now 5"):
        run_job(lora_run.job, "train.seed=5", verbose=False)
    assert not capsys.readouterr().err


SESSION = """
import json, sys
import ray.train.torch
import truetune

def drive(output):
    with truetune.Session(job, f"output={folder}/{output}", f"mlflow.tracking_uri={store}") as session:
        for step in session.steps():
            answers = session.sample(["the cat"] * 3, max_new_tokens=4, temperature=1.0)
            session.forward_backward(step)
            rows = [{"prompt": "a dog", "target": f"{each}.", "metadata": {"n": n}} for n, each in enumerate(answers)]
            session.forward_backward(rows, loss=lambda logprobs, metadata: -metadata["n"] * logprobs.sum())
            try:  # only one worker has the row that fails, and both must raise
                session.forward_backward(rows, loss=lambda logprobs, metadata: logprobs.sum() * (1 // metadata["n"]))
            except truetune.InputError as error:
                answers.append(str(error))
            session.optim_step()
        return answers, session.finish()["final_val"]

def work():
    with open(f"{folder}/{ray.train.get_context().get_world_rank()}.json", "w") as file:
        json.dump(drive("two"), file)

job, folder, store = sys.argv[1:]
ray.init()
scaling, storage = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=folder)
ray.train.torch.TorchTrainer(work, scaling_config=scaling, run_config=storage).fit()
with open(f"{folder}/alone.json", "w") as file:
    json.dump(drive("one"), file)
"""


def test_a_session_in_a_torch_trainer_gives_the_bytes_of_one_process(cluster, store, tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, tiny.rows(12), tiny.rows(3, "v"), lora={}, train={"batch_size": 4})
    command = [sys.executable, "-c", SESSION, job, tmp_path, store]
    done = subprocess.run(command, env=os.environ | cluster, capture_output=True, text=True, timeout=HUNG)
    assert done.returncode == 0, done.stderr
    first, second, alone = (json.loads((tmp_path / f"{name}.json").read_text()) for name in (0, 1, "alone"))
    assert first == second == alone
    assert "raised ZeroDivisionError" in alone[0][-1]
    assert Run(job, tmp_path / "two").results() == Run(job, tmp_path / "one").results()
