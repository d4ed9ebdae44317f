"""Distillation, online and from a cache, against the plain loop, without Ray."""

from dataclasses import replace

import pytest
import torch

from tests import plain, sessions, tiny
from truetune.data import teacher_cache
from truetune.data.shares import TokenTables
from truetune.errors import TruetuneError
from truetune.job.schema import Blend
from truetune.losses.distillation import Distillation
from truetune.losses.teacher import CachedTeacher, LiveTeacher, TeacherLogprobs
from truetune.model.device import Device
from truetune.model.forward import contract, packed
from truetune.model.forward.head import IdentityHead
from truetune.train import trainer

ROWS, VAL = tiny.rows(21), tiny.rows(7, "v")
TRAIN = {"batch_size": 6, "epochs": 2, "learning_rate": 0.003}


def job_of(folder, student, teacher, lora=None, **distill):
    distill["teacher"] = {"name": str(teacher)}
    return tiny.write_job(folder, student, ROWS, VAL, lora=lora, distill=distill, train=TRAIN | {"shuffle": False})


def assert_follows(steps, expected, tolerance):
    for step, wanted in zip(steps, expected, strict=True):
        assert step["grad_norm"] == pytest.approx(wanted.pop("grad_norm"), rel=10 * tolerance)
        assert {name: step[name] for name in wanted} == pytest.approx(wanted, abs=tolerance)


def first_validation(job):
    session = sessions.fresh(job)
    next(session.steps())
    return session.validations[0]


def plain_steps(student, teacher, model=None, **distill):
    loss_of = plain.distilled_from(plain.load(teacher), **distill)
    return plain.train(model or plain.load(student), plain.encode(student, ROWS), **TRAIN, loss_of=loss_of)


@pytest.mark.parametrize(
    ("student", "teacher", "sizes", "paths"),
    [
        ("llama", "gemma2", (320, 320), ["fast", "fast"]),
        ("gemma2", "cohere", (320, 320), ["fast", "fast"]),
        ("llama", "granite", (320, 384), ["fast", "fast"]),
        ("phi", "gpt2", (384, 320), ["fast", "fast"]),  # the teacher has dropout
        ("llama", "bloom", (320, 320), ["fast", "plain"]),
        ("bloom", "llama", (320, 320), ["plain", "fast"]),
    ],
)
def test_online_steps_match_the_plain_loop(tmp_path, model_of, monkeypatch, student, teacher, sizes, paths):
    monkeypatch.setitem(packed.MICRO_BATCH_TOKENS, "cpu", 60)
    monkeypatch.setitem(contract.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    student = model_of(student, vocab_size=sizes[0])
    teacher = model_of(
        teacher, vocab_size=sizes[1], **{"resid_pdrop": 0.5} if teacher == "gpt2" else {"hidden_size": 48}
    )
    session = sessions.fresh(job_of(tmp_path, student, teacher, temperature=3, alpha=0.4))
    assert [session.environment[name] for name in ("path", "teacher_path")] == paths
    assert_follows(sessions.train(session), plain_steps(student, teacher, temperature=3, alpha=0.4), 1e-4)


def test_lora_matches_the_plain_loop(tmp_path, llama, gemma):
    job = job_of(tmp_path, llama, gemma, {"r": 4, "dropout": 0})
    start = sessions.fresh(job, recorded=sessions.EAGER).trainer.model.module
    assert_follows(sessions.train(sessions.fresh(job)), plain_steps(llama, gemma, start), 1e-4)


@pytest.mark.parametrize("top_k", [None, 8])
def test_validation_gives_the_students_cross_entropy_and_the_teachers(tmp_path, llama, gemma, top_k):
    first = first_validation(job_of(tmp_path, llama, gemma, top_k=top_k))
    _, terms = plain.distilled_from(plain.load(gemma), top_k=top_k)(plain.load(llama), plain.encode(llama, VAL))
    loss, accuracy = plain.score(plain.load(llama), plain.encode(llama, VAL))
    del terms["ce_loss"]
    expected = terms | {"loss": loss.item(), "perplexity": loss.exp().item(), "token_accuracy": accuracy}
    assert first == pytest.approx(
        {f"val_{name}": n for name, n in expected.items()} | {"step": 0, "epoch": 0}, rel=1e-3
    )


def test_neither_models_logits_exist_for_more_than_a_chunk(tmp_path, llama, gemma, monkeypatch):
    session, rows = sessions.fresh(job_of(tmp_path, llama, gemma)), []
    monkeypatch.setitem(contract.CHUNK_LOGITS, "cpu", 4 * tiny.VOCABULARY)

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (tiny.VOCABULARY,) and result._base is None:
                rows.append(result.numel() // tiny.VOCABULARY)
            return result

    steps = session.planned_steps("train")
    session.trainer.step(next(steps))  # packs the teacher's head, which is as wide as its logits
    with Watcher():
        assert session.trainer.step(next(steps)).sums.count > 20
    assert max(rows) == 4


def test_a_cache_of_the_whole_vocabulary_matches_online_distillation(tmp_path, llama, gemma):
    online, cached = (sessions.train(sessions.fresh(job_of(tmp_path, llama, gemma, top_k=k))) for k in (None, 100_000))
    assert [step["loss"] for step in cached] == pytest.approx([step["loss"] for step in online], abs=5e-3)
    assert {step["top_k_mass"] for step in cached} == {1}


@pytest.mark.parametrize(("top_k", "size"), [(1, 320), (12, 320), (12, 384)])
def test_a_cache_of_a_few_accounts_for_the_rest(tmp_path, model_of, monkeypatch, top_k, size):
    monkeypatch.setattr(teacher_cache, "LEAST_PART_TOKENS", 50)
    monkeypatch.setitem(contract.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    student, teacher = model_of("llama", vocab_size=size), model_of("qwen2", vocab_size=352)
    session = sessions.fresh(job_of(tmp_path, student, teacher, top_k=top_k))
    assert len(session.planned.data.caches["train"].parts) > 5
    assert_follows(sessions.train(session), plain_steps(student, teacher, top_k=top_k), 2e-3)


def test_a_sure_student_and_a_teacher_that_rules_tokens_out_give_finite_numbers():
    logits, targets = torch.tensor([[900.0, 0.0, 1.0, 2.0]]), torch.tensor([0])
    whole = torch.tensor([[0.5, 0.0, 0.25, 0.25]]).log()
    top = TeacherLogprobs(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0]]), torch.zeros(1), 4)
    cpu = Device(torch.device("cpu"))
    for kind, teacher, divergence in ((LiveTeacher, whole, 448.21028), (CachedTeacher, top, 448.10305)):
        objective = Distillation(Blend(temperature=1, alpha=1), None, None, lambda kind=kind: kind(None, cpu))
        leaf = logits.clone().requires_grad_()
        output = contract.ForwardOutput(leaf, IdentityHead(4), targets, cpu, grad_scale=1.0)
        assert objective.loss_and_backward(output, lambda *_, teacher=teacher: teacher).losses.item() == pytest.approx(
            divergence
        )
        assert leaf.grad[0, 0].item() == pytest.approx(0.5)
        assert leaf.grad.sum().item() == pytest.approx(0, abs=1e-6)


def is_kept(session, part=0):
    cache, tables = session.planned.data.caches["train"], sessions.train_tables(session.planned)
    filled = cache.fill(part, tables, lambda _: ([], {"made": "again"}))
    return (filled.environment, filled.is_new) == (session.config.cache_environments[0], False)


def test_a_part_that_was_made_from_other_tokens_is_made_again(tmp_path, llama, gemma, monkeypatch):
    session = sessions.fresh(job_of(tmp_path, llama, gemma, top_k=4))
    examples = TokenTables.examples
    assert is_kept(session)
    monkeypatch.setattr(
        TokenTables, "examples", lambda *each: [replace(e, tokens=e.tokens + 1) for e in examples(*each)]
    )
    assert not is_kept(session)


def test_a_damaged_part_is_found_and_never_trained_on(tmp_path, llama, gemma):
    session = sessions.fresh(job_of(tmp_path, llama, gemma, top_k=4))
    cache, before = session.planned.data.caches["train"], sessions.weights(session)
    assert [is_kept(session, part) for part in cache.parts] == [True] * 2
    first, second = (cache.path(part).read_bytes() for part in cache.parts)
    for content in (b"", first[:-1], b"\xff" + first[1:], second):
        cache.path(0).write_bytes(content)
        assert not is_kept(session)
    cache.path(0).write_bytes(second)
    with pytest.raises(TruetuneError, match=r'the entry of the example "t\d" changed'):
        sessions.train(session)
    assert torch.equal(sessions.weights(session), before)


def test_the_cache_is_named_for_all_that_its_entries_depend_on(tmp_path, llama, gemma):
    job = job_of(tmp_path, llama, gemma, top_k=4)
    other = tiny.write_manifest(tmp_path / "other.jsonl", ROWS[1:])

    def folder(*overrides):
        return sessions.plan(job, *overrides).data.caches["train"].folder

    same = ["distill.alpha=1", "train.seed=1", "lora.r=2", "name=other"]
    assert folder(*same) == folder()
    changes = [["distill.top_k=5"], ["distill.temperature=1"], [f"distill.teacher.name={llama}"], []]
    changes += [["data.max_seq_len=99"], [f"data.train.{key}={value}" for key, value in other.items()]]
    assert len({folder(*overrides) for overrides in changes}) == len(changes)


@pytest.mark.parametrize("top_k", [None, 8])
def test_a_resume_in_the_middle_of_an_epoch_gives_the_unbroken_run(tmp_path, llama, gemma, top_k):
    job = job_of(tmp_path, llama, gemma, {"dropout": 0.2}, top_k=top_k)
    unbroken = sessions.fresh(job)
    sessions.train(unbroken, 2)
    sessions.save_copy(unbroken, "stopped")
    resumed = sessions.begin(job, "output=stopped")
    assert resumed.state.step == 2

    def epochs(session):
        ends = [report.metrics for report in sessions.reports(session) if report.kind == "training"]
        return [(end["train_loss"], end["train_perplexity"]) for end in ends]

    one, other = epochs(unbroken), epochs(resumed)
    assert one == other != []
    assert torch.equal(sessions.weights(unbroken), sessions.weights(resumed))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("top_k", [None, 8])
def test_half_precision_stays_near_fp32(tmp_path, llama, gemma, monkeypatch, precision, top_k):
    monkeypatch.setattr(trainer, "FIRST_LOSS_SCALE", 256.0)
    session = sessions.fresh(job_of(tmp_path, llama, gemma, top_k=top_k), device=Device(torch.device("cpu"), precision))
    expected = [step["loss"] for step in plain_steps(llama, gemma, top_k=top_k)]
    assert [step["loss"] for step in sessions.train(session)] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("top_k", [None, 8])
def test_a_student_with_no_opinion_does_not_agree_with_its_teacher(tmp_path, gemma, top_k):
    student = plain.load(folder := tiny.save_model(tmp_path / "student", tie_word_embeddings=False))
    student.lm_head.weight.data.zero_()
    student.save_pretrained(folder)
    _, terms = plain.distilled_from(plain.load(gemma))(student, plain.encode(folder, VAL))
    first = first_validation(job_of(tmp_path, folder, gemma, top_k=top_k))
    assert first["val_teacher_agreement"] == terms["teacher_agreement"] < 0.2
