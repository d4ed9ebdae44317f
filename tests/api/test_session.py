"""A Session in one process: its loop against the command, resuming, sampling, and what a caller does of its own."""

import errno
import gc
import json
import shutil
from pathlib import Path

import pytest
import torch

from tests import chat_shapes, plain, sessions, tiny
from tests.commands import truetune
from tests.finished import Run, mlflow_runs, read_json
from truetune import InputError, LanguageModelTrainer, Session, TruetuneError, load_manifest, run_job, tokenise
from truetune.train.adamw import AdamW
from truetune.train.state import Snapshot

ROWS, VAL = tiny.rows(12), tiny.rows(3, "v")
TRAIN = {"batch_size": 4, "learning_rate": 0.003, "epochs": 2}


@pytest.fixture
def job(tmp_path, llama):
    return tiny.write_job(tmp_path, llama, ROWS, VAL, train=TRAIN | {"shuffle": False})


def saved(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).glob("[am]*/*.safetensors")}


def departures(session):
    return [(each["what"], each["step"]) for each in read_json(session.folder.record)["departures"]]


def test_its_loop_leaves_the_run_that_the_command_leaves(lora_run, tmp_path, cli):
    with Session(lora_run.job, f"output={tmp_path}/run") as session:
        for step in session.steps():
            session.forward_backward(step)
            if step.number % 13 == 0:  # none of these may change a byte
                session.sample(["the cat"], max_new_tokens=3, temperature=1.0)
                session.evaluate()
                torch.rand(3)
            session.optim_step()
        summary = session.finish()
    assert summary == read_json(tmp_path / "run" / "summary.json")
    assert Run(lora_run.job, tmp_path / "run").results() == lora_run.results()
    assert cli("verify", tmp_path / "run").returncode == 0


def job_of(method, folder, llama, gemma):
    teacher, prompts = {"name": str(gemma)}, (tiny.prompt_rows(8), tiny.prompt_rows(3, "v"))
    rows, sections = {
        "live teacher": ((ROWS, VAL), {"distill": {"teacher": teacher}}),
        "cached teacher": ((ROWS, VAL), {"distill": {"teacher": teacher, "top_k": 8}}),
        "on policy": (prompts, {"distill": {"teacher": teacher, "on_policy": True, "max_new_tokens": 6}}),
        "dpo": ((tiny.preference_rows(8), tiny.preference_rows(3, "v")), {"preference": {}}),
        "grpo": (prompts, {"grpo": {"rewards": [tiny.write_reward(folder)], "group_size": 4, "max_new_tokens": 6}}),
    }[method]
    return tiny.write_job(folder, llama, *rows, lora={}, train=TRAIN, **sections)


METHODS = ["live teacher", "cached teacher", "on policy", "dpo", "grpo"]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_commands_bytes(cluster, store, method, tmp_path, llama, gemma):
    job = job_of(method, tmp_path, llama, gemma)
    ours, _ = sessions.finish(job, "output=ours/run")
    truetune("train", job, "cluster.workers=2", f"mlflow.tracking_uri={store}", env=cluster)
    assert saved(ours) == saved("runs/tiny") != {}


@pytest.mark.parametrize("method", METHODS)
def test_leaving_the_block_saves_and_the_same_program_resumes(method, tmp_path, llama, gemma):
    job = job_of(method, tmp_path, llama, gemma)
    with pytest.raises(KeyboardInterrupt), sessions.begin(job) as session:
        sessions.train(session, 3)
        session.forward_backward(next(session.steps()))
        raise KeyboardInterrupt
    with sessions.begin(job) as session:
        assert sessions.train(session)[0]["step"] == 4
        session.finish()
    assert saved("runs/tiny") == saved(sessions.finish(job, "output=whole")[0]) != {}


def test_an_interrupted_backward_pass_can_be_run_again_and_an_interrupted_update_can_not(job, monkeypatch):
    whole, session = sessions.fresh(job), sessions.begin(job)
    sessions.train(whole, 2)

    def interrupt(*_):
        raise KeyboardInterrupt

    first_layer = session.trainer.model.module.model.layers[0].mlp.down_proj.weight
    with first_layer.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
        sessions.train(session, 1)
    session.forward_backward(next(session.steps()))  # a cell that was stopped before its optim_step
    sessions.train(session, 2)
    assert sessions.weights(session).equal(sessions.weights(whole))

    session.save()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AdamW, "step", interrupt)
        sessions.train(session, 1)
    with pytest.raises(TruetuneError, match="interrupted halfway"):
        session.finish()
    session.close()
    again = sessions.begin(job)
    assert again.state.step == 2 and sessions.weights(again).equal(sessions.weights(whole))


def test_a_dict_needs_no_pins_and_is_the_same_job_as_its_file(job, llama):
    data = {"train": Path("train.jsonl"), "val": [{"path": "val.jsonl"}]}
    given = {"name": "dict", "model": {"name": llama}, "data": data, "train": TRAIN | {"shuffle": False}}
    before = repr(given)
    folder, _ = sessions.finish(given, "train.seed=3")
    assert saved(folder) == saved(sessions.finish(job, "train.seed=3")[0])
    assert repr(given) == before
    assert run_job(given, "train.seed=3", verbose=False)["total_steps"] == 6  # it finds the run finished
    assert len(mlflow_runs(folder)) == 1
    tiny.write_manifest(Path("train.jsonl"), ROWS[1:])
    with pytest.raises(InputError, match=r"data\.train\.sha256 was"):
        Session(given, "train.seed=3")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": {"epoch": 2}}, r'^job: unknown key "train.epoch". Did you mean train.epochs'),
        ({"loss": {"function": print}}, "it holds a function"),
        ({"data": {"train": "gone.jsonl"}}, r"^gone.jsonl: can't read the manifest"),
        ({"output": "/tmp/ray/session_2026-01-01_00-00-00_1_2/artifacts/run"}, "which Ray deletes"),
    ],
)
def test_a_wrong_dict_is_refused(job, change, message):
    with pytest.raises(InputError, match=message):
        Session(json.loads(job.read_text()) | change)


def test_it_samples_what_transformers_generates_and_a_finished_run_still_does(job, llama, capsys):
    prompts = [row["prompt"] for row in VAL]
    with sessions.begin(job) as session:
        sessions.train(session)
        answers = session.sample(prompts, max_new_tokens=5)
        drawn = session.sample(prompts[:1] * 4, max_new_tokens=5, temperature=1.0)
        assert len(set(drawn)) > 1
        assert drawn != session.sample(prompts[:1] * 4, 5, 1.0)
        summary = session.finish()
    model, tokenizer = plain.load("runs/tiny/model"), tiny.tokenizer()
    generated = [plain.generate(model, tokenizer.encode(prompt), 5, [0]) for prompt in prompts]
    assert answers == tokenizer.batch_decode(generated, skip_special_tokens=True)

    files = {path: path.read_bytes() for path in Path("runs/tiny").rglob("*.*") if path.is_file()}
    with sessions.begin(job) as again:
        assert list(again.steps()) == []
        assert "so this loop trains nothing" in capsys.readouterr().err
        assert again.sample(prompts, max_new_tokens=5) == answers
        assert again.evaluate()["val_loss"] == summary["final_val"]["loss"]
        with pytest.raises(InputError, match="the run is finished"):
            again.forward_backward(ROWS)
        assert again.finish() == summary
    assert files == {path: path.read_bytes() for path in Path("runs/tiny").rglob("*.*") if path.is_file()}
    with pytest.raises(InputError, match="it was the job's own, and now it is a function"):
        sessions.begin(job, loss=lambda logprobs: -logprobs.mean())
    shutil.rmtree("runs/tiny/checkpoints")
    with pytest.raises(InputError, match="checkpoint of its kept step is gone"):
        sessions.begin(job).sample(prompts)


def test_a_chat_models_prompt_goes_through_its_template(tmp_path):
    tokenizer = chat_shapes.tokenizer(chat_shapes.CHATML)
    tokenizer.save_pretrained(model := tiny.save_model(tmp_path / "base", vocab_size=340))
    system = {"role": "system", "content": "the hill"}
    rows = [tiny.chat_row(x, system, chat_shapes.user(x), chat_shapes.assistant("cat")) for x in tiny.WORDS[:4]]
    session = sessions.begin(tiny.write_job(tmp_path, model, rows))
    messages = [system, chat_shapes.user("red dog")]
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    expected = tokenizer.decode(plain.generate(plain.load(model), asked, 4, []))
    assert session.sample(["red dog", messages], max_new_tokens=4) == [expected] * 2
    as_pair = session.forward_backward([{"prompt": "red dog", "target": "cat"}])
    assert as_pair == session.forward_backward([{"messages": [*messages, chat_shapes.assistant("cat")]}])


def test_own_examples_and_an_own_rate_train_as_a_plain_loop_does(job, llama, cli):
    own, session = tiny.rows(9, "own"), sessions.begin(job, "train.lr_scheduler=constant")
    rows = load_manifest(**tiny.write_manifest(Path("own.jsonl"), own))
    as_dicts = [{"prompt": row["prompt"], "target": row["target"]} for row in own[:3]]
    found = []
    for examples in (as_dicts, rows[3:6], tokenise(rows[6:], tiny.tokenizer()).accepted):
        loss = session.forward_backward(examples)["loss"]
        found.append({"loss": loss, "grad_norm": session.optim_step(lr=0.01)["grad_norm"], "lr": 0.01})
    model = plain.load(llama)
    expected = plain.train(model, plain.encode(llama, own), 3, learning_rate=0.01, lr_scheduler="constant")
    assert found == [pytest.approx(step, abs=1e-4) for step in expected]

    summary = session.finish()
    assert summary["final_val"]["loss"] == pytest.approx(plain.score(model, plain.encode(llama, VAL))[0].item(), 1e-4)
    assert (summary["total_steps"], summary["stopped_early"]) == (3, True)
    assert departures(session) == [("examples", 1), ("rate", 1), ("end", 3)]
    assert "its own learning rate from step 1" in Path("runs/tiny/model/README.md").read_text()
    assert cli("verify", "runs/tiny").returncode == 0
    assert "its job alone doesn't make this model" in cli("train", job, "train.lr_scheduler=constant").refusal()
    assert "its own examples from step 1" in cli("verify", "runs/tiny", "--replay").stderr


def test_two_backward_passes_add_their_gradients(job, llama):
    session, model = sessions.fresh(job), plain.load(llama)
    session.forward_backward(tiny.rows(2, "forgotten"))
    session.zero_grad()
    for rows in (ROWS[:2], ROWS[2:7]):
        loss, _ = plain.score(model, plain.encode(llama, rows))
        loss.backward()
        assert session.forward_backward(rows)["loss"] == pytest.approx(loss.item(), 1e-5)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert session.optim_step()["grad_norm"] == pytest.approx(norm.item(), 1e-4)
    assert departures(session) == [("examples", 1), ("accumulation", 1)]


def test_a_backward_pass_that_fails_leaves_the_earlier_ones_gradient(job):
    clean, troubled = sessions.fresh(job), sessions.fresh(job)
    for session in (clean, troubled):
        session.forward_backward(ROWS[:2])
    with pytest.raises(InputError, match="raised KeyError"):
        troubled.forward_backward(ROWS[2:4], loss=lambda metadata: metadata["reward"])
    for session in (clean, troubled):
        session.forward_backward(ROWS[4:6])
        session.optim_step()
    assert sessions.weights(troubled).equal(sessions.weights(clean))


def test_a_save_that_failed_is_tried_again(job, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    sessions.train(session := sessions.begin(job), 2)
    with monkeypatch.context() as patch, pytest.raises(TruetuneError, match="Free some space"):
        patch.setattr(Snapshot, "write", full)
        session.save()
    session.close()
    assert sessions.begin(job).state.step == 2


def test_steps_past_the_plans_end_are_saved_and_can_be_the_best(job):
    session = sessions.begin(job, "train.max_steps=2", "train.keep=best", "train.eval_every=1")
    for rate in (0.001, 0.001, 0.001, 0.001, 1.0):  # on the validation rows' own text, and then far too fast
        session.forward_backward(VAL)
        session.optim_step(lr=rate)
    assert session.finish()["kept_step"] == 4


def test_a_departure_after_the_last_checkpoint_is_forgotten(job):
    session = sessions.begin(job)
    session.forward_backward(next(session.steps()))
    session.optim_step(lr=0.003)  # which is the job's own
    session.save()
    session.forward_backward(ROWS[:2])
    session.optim_step()
    assert departures(session) == [("examples", 2)]
    session._run_resources.close()  # as a crash would
    assert departures(sessions.begin(job)) == []


def test_calls_out_of_order_and_wrong_arguments_are_refused_and_lose_nothing(job):
    session = sessions.begin(job)
    first, second, *_ = session.steps()
    for call, message in [
        (session.optim_step, "no gradient to apply"),
        (session.finish, "no step has been taken"),
        (lambda: session.forward_backward(second), "given step 2, but the next one is 1"),
        (lambda: session.forward_backward([]), "there are none"),
        (lambda: session.forward_backward(ROWS[0]), "examples is a dict"),
        (lambda: session.forward_backward([{"prompt": "a", "completion": "b"}]), r'\[0\]: .* Call it "target"'),
        (lambda: session.forward_backward([ROWS[0], tiny.row("a", "x" * 2000)]), r"\[1\]: .* over data.max_seq_len"),
        (lambda: session.forward_backward(tiny.preference_rows(1)), "preference pairs go with"),
        (lambda: session.optim_step(lr=float("nan")), "lr is NaN"),
        (lambda: session.sample("the cat"), "Put it in a list"),
        (lambda: session.sample(["a", ""]), r"prompts\[1\]: is empty"),
        (lambda: Session(job), "a Session that is still open"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    session.forward_backward(first)
    session.optim_step()
    sessions.train(session)
    session.finish()
    assert saved("runs/tiny") == saved(sessions.finish(job, "output=whole")[0])
    with pytest.raises(InputError, match="is closed"):
        session.sample(["a"])


def test_one_that_is_dropped_frees_its_folder(job):
    Session(job, track=False, verbose=False)
    gc.collect()
    assert sessions.begin(job).state.step == 0


def test_the_callers_torch_settings_neither_change_nor_change_the_bytes(job):
    usual = sessions.fresh(job, "lora.r=4")
    sessions.train(usual, 2)
    state = torch.get_rng_state()
    try:
        torch.set_num_threads(2)
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
        with torch.no_grad():
            sessions.train(session := sessions.fresh(job, "lora.r=4"), 2)
        found = torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
    finally:
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert found == (2, torch.float64, "medium")
    assert torch.get_rng_state().equal(state)
    assert sessions.weights(session).equal(sessions.weights(usual))


@pytest.mark.parametrize("base", [Session, LanguageModelTrainer])
def test_an_override_of_compute_loss_is_refused(base):
    class Mine(base):
        def compute_loss(self, model, inputs):
            return 0

    with pytest.raises(InputError, match=r"^Mine.compute_loss: Truetune would never call it. Pass loss="):
        Mine(torch.nn.Linear(1, 1))
