"""Distillation, plain text and a start from scratch, through `truetune train` on the shared Ray cluster."""

import shutil
from pathlib import Path

import pytest

from tests import plain, tiny
from tests.commands import logged, truetune
from tests.finished import VAL, Run, read_json
from tests.processes import Training, ray_actors
from truetune.storage.location import files_in

ROWS = tiny.rows(47)
TEACHERS = "MapBatches(_work)"
TRAIN = {"batch_size": 12, "epochs": 2, "learning_rate": 0.003}


def job_of(folder, student, teacher, store, rows=ROWS, **distill):
    train, distill = TRAIN | {"shuffle": False, "packs_per_step": 3}, distill | {"teacher": {"name": str(teacher)}}
    return tiny.write_job(folder, student, rows, VAL, distill=distill, train=train, mlflow={"tracking_uri": store})


def stored(folder):
    return {name: path.read_bytes() for name, path in files_in(folder, "*/part-*").items()}


def test_a_gemma_teacher_and_a_llama_student_on_two_workers(cli, cluster, store, tmp_path, llama, gemma):
    teacher = shutil.copytree(gemma, tmp_path / "teacher")
    job, run = job_of(tmp_path, llama, teacher, store), Path("runs/tiny")
    outcome = truetune("train", job, "cluster.workers=2", env=cluster)
    assert outcome.stderr.count("Warning") == outcome.stderr.count("didn't stop")
    assert [read_json(run / "run.json")["device"][name] for name in ("path", "teacher_path")] == ["fast", "fast"]

    reference, val = plain.load(llama), plain.encode(llama, VAL)
    expected = plain.train(
        reference, plain.encode(llama, ROWS), **TRAIN, loss_of=plain.distilled_from(plain.load(gemma))
    )
    results = Run(job, run).results()
    for name in expected[0]:
        curve = [value for _, value in results["curves"][name]]
        assert curve == pytest.approx([step[name] for step in expected], abs=1e-4)
    final = results["summary"]["final_val"]
    for name, model in (("loss", reference), ("loss", plain.load(run / "model")), ("teacher_loss", plain.load(gemma))):
        assert final[name] == pytest.approx(plain.score(model, val)[0].item(), abs=1e-4)

    assert cli("verify", run).returncode == 0
    (teacher / "model.safetensors").write_bytes((llama / "model.safetensors").read_bytes())
    assert "teacher: model.safetensors has changed" in cli("verify", run).stderr
    assert "distill.teacher was" in cli("train", job).refusal()


@pytest.mark.slow
def test_a_student_from_scratch_learns_a_text_from_a_cache(cluster, store, tmp_path, llama, gemma):
    text = "".join(row["target"] for row in ROWS) * 2
    job = job_of(tmp_path, llama, gemma, store, [tiny.text_row("a", text)], top_k=8)
    overrides = ["model.from_scratch=true", "model.config.num_hidden_layers=1", "data.max_seq_len=41"]
    outcome = truetune("train", job, *overrides, "cluster.workers=1", env=cluster)
    assert outcome.stderr.count("Warning") == outcome.stderr.count("didn't stop")
    assert "teacher_path" not in read_json(Path("runs/tiny/run.json"))["device"]
    assert len(stored(Path("runs/teacher-cache"))) > 3

    tokens, start = [0, *tiny.tokenizer().encode(text), 0], plain.load("runs/tiny/start")
    assert len(start.model.layers) == 1
    windows = [(tokens[at : at + 41], 1) for at in range(0, len(tokens) - 1, 40)]
    expected = plain.train(start, windows, **TRAIN, loss_of=plain.distilled_from(plain.load(gemma), top_k=8))
    steps = [event["data"] for event in logged("runs/tiny", "training_step")]
    for name in ("loss", "top_k_mass"):
        assert [step[name] for step in steps] == pytest.approx([step[name] for step in expected], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("top_k", [None, 8])
def test_the_bytes_of_the_model_and_the_cache_follow_the_job(cluster, store, tmp_path, llama, gemma, top_k):
    job, outcomes = job_of(tmp_path, llama, gemma, store, top_k=top_k), []
    for workers in (1, 2, 3):
        truetune("train", job, "lora.dropout=0.2", f"cluster.workers={workers}", f"output={workers}/run", env=cluster)
        outcomes.append((Run(job, Path(f"{workers}/run")).results(), stored(Path(f"{workers}/teacher-cache"))))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert bool(outcomes[0][1]) == bool(top_k)


@pytest.mark.slow
def test_a_cache_on_s3_outlives_a_lost_teacher_and_is_repaired_and_shared(store, remote, tmp_path, llama, gemma):
    job, cache = job_of(tmp_path, llama, gemma, store, top_k=8), remote / "cache"
    overrides = [f"distill.cache={cache}", "cluster.workers=1", "model.from_scratch=true"]
    with Training(job, tmp_path / "first", *overrides) as first:
        first.wait_until(lambda: ray_actors(TEACHERS), "the teacher")
        ray_actors(TEACHERS)[0].kill()
        first.end(0)
    assert len(files_in(cache, "*/.used")) == 2  # the last use of each split's entry, for `truetune cache`
    whole = stored(cache)
    gone, damaged, *_ = whole
    (cache / gone).unlink()
    (cache / damaged).write_bytes(whole[damaged][::-1])

    second = truetune("train", job, *overrides, f"output={remote}/second", "cluster.shard=true", "distill.alpha=1")
    assert f"2 parts made, {len(whole) - 2} reused" in second.stderr
    assert stored(cache) == whole
    replay = truetune("verify", tmp_path / "first", "--replay", "--workers=2")
    assert " 0 parts made" in replay.stderr


@pytest.mark.slow
def test_a_teacher_that_keeps_dying_is_given_up_on(cluster, store, tmp_path, llama, gemma):
    job = job_of(tmp_path, llama, gemma, store, top_k=8)
    with Training(job, tmp_path / "run", "cluster.workers=1", "cluster.max_restarts=0", cluster=cluster) as training:
        # Once it has loaded the compiled kernels, it has been counted.
        training.wait_until(lambda: any("compiled/" in str(each.memory_maps()) for each in ray_actors(TEACHERS)), "it")
        ray_actors(TEACHERS)[0].kill()
        assert "The teacher's process was lost, and the 0 restarts" in training.end(1).stderr
