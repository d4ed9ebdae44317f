"""FSDP2 on one, two and three workers, against the plain loop and against each other."""

import pytest
import torch
import torch.multiprocessing
from peft import PeftModel
from safetensors import safe_open

from tests import agents, plain, sessions, tiny, workers

ROWS, VAL = tiny.rows(22), tiny.rows(7, "v")
TRAIN = {"batch_size": 7, "epochs": 2, "learning_rate": 0.003, "weight_decay": 0.1}  # the last step has one pack
FAMILIES = {"llama": "fast", "gpt2": "fast", "gemma2": "fast", "mixtral": "fast", "bloom": "plain", "lfm2": "unshared"}
HALVES = [("bf16", "lora"), ("fp16", "llama")]
TAUGHT = [(kind, shard) for kind in ("taught", "cached") for shard in (True, False)]
# Jobs that also run unsharded, each with its sharded case.
REPLICATED = {"lora": "lora-3", "dropout": "dropout-3"} | {kind: kind for kind in ("mixtral", "bloom", "tower", "dora")}
PREFERRING = ["dpo", "dpo-plain", "dpo-unpacked"]
WITH_ANY_WORKERS = ["grpo", "on-policy", "agent", "classify", "reward_model", "kto"]
MOMENTS = "train.moments=bf16"
CHECKPOINTING = "train.activation_checkpointing=true"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, model_of, gemma, agent):
    def job(model, lora=None, rows=ROWS, **distill):
        prefers = "chosen" in rows[0]
        train = TRAIN | {"shuffle": False, "packs_per_step": 4}
        folder = tmp_path_factory.mktemp("job")
        sections = {"lora": lora, "train": train, "distill": distill or None, "output": str(folder / "run")}
        if lora or model == model_of("bloom"):  # answers with our cache, and with the model's own
            sections["eval"] = {"metrics": ["chrf"], "max_new_tokens": 3, "rows": 5}
        val = tiny.preference_rows(3, "v") if prefers else VAL
        return tiny.write_job(folder, model, rows, val, **sections, preference={} if prefers else None)

    def on_policy(model, lora, **sections):
        folder, train = tmp_path_factory.mktemp("job"), TRAIN | {"batch_size": 4, "packs_per_step": 3, "max_steps": 4}
        sections |= {"lora": lora, "train": train, "output": str(folder / "run")}
        return tiny.write_job(folder, model, tiny.prompt_rows(9), tiny.prompt_rows(2, "v"), **sections)

    def with_section(name, make_rows, lora):
        folder, train = tmp_path_factory.mktemp("job"), TRAIN | {"batch_size": 4, "packs_per_step": 3}
        sections = {name: {}, "lora": lora, "train": train, "output": str(folder / "run")}
        return tiny.write_job(folder, model_of("llama"), make_rows(9), make_rows(3, "v"), **sections)

    four_steps = {"batch_size": 3, "packs_per_step": 3, "max_steps": 4}
    acting = {"train": four_steps, "lora": {"r": 2}, "kl": 0.1, "updates": 2}
    grpo = {"rewards": [tiny.write_reward(tmp_path_factory.mktemp("reward"))], "group_size": 3, "max_new_tokens": 3}
    taught = {"teacher": {"name": str(gemma)}, "on_policy": True, "max_new_tokens": 3}
    return {family: job(model_of(family)) for family in FAMILIES} | {
        "lora": job(model_of("llama"), {"r": 2, "dropout": 0.2}),  # so the third worker has no rows of lora_A
        "dora": job(model_of("gpt2"), {"r": 2, "dropout": 0.2, "use_dora": True, "modules_to_save": ["wte", "ln_1"]}),
        "tower": job(tiny.save_with_vision_tower(tmp_path_factory.mktemp("tower"))),
        "lora-plain": job(model_of("llama"), {"r": 2, "dropout": 0, "target_modules": ["embed_tokens", "v_proj"]}),
        "dropout": job(model_of("gpt2", resid_pdrop=0.2, attn_pdrop=0.2)),
        "alike": job(model_of("llama"), {"r": 2, "dropout": 0.2}, tiny.alike_rows(22)),
        "dpo": job(model_of("llama"), {"r": 2, "dropout": 0.2}, tiny.preference_rows(15)),
        "dpo-plain": job(model_of("bloom"), None, tiny.preference_rows(8)),
        "dpo-unpacked": job(model_of("mamba"), None, tiny.preference_rows(8)),
        "grpo": on_policy(model_of("llama"), {"r": 2}, grpo=grpo),
        "on-policy": on_policy(model_of("llama"), None, distill=taught),
        "agent": agents.write_job(tmp_path_factory.mktemp("job"), agent, **acting),
        "classify": with_section("classify", tiny.labelled_rows, {"r": 2}),
        "reward_model": with_section("reward_model", tiny.preference_rows, None),
        "kto": with_section("kto", tiny.feedback_rows, {"r": 2}),
        "taught": job(model_of("llama"), teacher={"name": str(gemma)}),
        "cached": job(model_of("llama"), teacher={"name": str(gemma)}, top_k=8),
        "plainly-taught": job(model_of("llama"), teacher={"name": str(model_of("bloom"))}),
    }


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, jobs):
    cases = [(family, jobs[family], 3, {}) for family in [*FAMILIES, "lora-plain", "tower", "dora"]]
    cases += [(f"alike-{n}", jobs["alike"], n, {"shard": False}) for n in (1, 3)]
    for kind in ("lora", "dropout"):
        cases += [
            (f"{kind}-3", jobs[kind], 3, {}),
            (f"{kind}-2", jobs[kind], 2, {"overrides": [CHECKPOINTING]}),
            (f"{kind}-1", jobs[kind], 1, {}),
            (f"{kind}-3-then-2", jobs[kind], 2, {"resume": f"{kind}-3"}),
            (f"{kind}-1-then-3", jobs[kind], 3, {"resume": f"{kind}-1"}),
        ]
    cases += [(f"{precision}-{n}", jobs[job], n, {"precision": precision}) for precision, job in HALVES for n in (1, 2)]
    cases += [(f"{kind}-replicated", jobs[kind], 2, {"shard": False}) for kind in REPLICATED]
    cases += [
        ("inexact", jobs["llama"], 2, {"overrides": ["train.exact=false"]}),
        ("unproven", jobs["bloom"], 2, {"resume": "bloom"}),
        ("unsharded", jobs["llama"], 1, {"resume": "llama", "shard": False}),
        ("into-shards", jobs["dropout"], 3, {"resume": "dropout-replicated"}),
        ("moments-3", jobs["llama"], 3, {"overrides": [MOMENTS], "spare_bytes": 2**30}),  # no layer is gathered twice
        ("moments-alone", jobs["llama"], 1, {"overrides": [MOMENTS], "shard": False}),
        ("moments-resumed", jobs["llama"], 2, {"resume": "moments-3"}),
        ("poisoned", jobs["llama"], 2, {"poison": True}),
    ]
    return run_cases(tmp_path_factory, cases)


@pytest.fixture(scope="module")
def outcome_of_method(tmp_path_factory, jobs):
    """Like `outcome`, for distillation, preferences, QLoRA and the model's own answers."""
    cases = [(kind, jobs[kind], 3, {}) for kind in [*PREFERRING, "plainly-taught"]]
    cases += [(f"{kind}-{n}-{shard}", jobs[kind], n, {"shard": shard}) for kind, shard in TAUGHT for n in (1, 2, 3)]
    cases += [(f"{kind}-alone", jobs[kind], 1, {"shard": False}) for kind in PREFERRING]
    nf4 = {"shard": False, "overrides": ["model.quantize=nf4"]}
    cases += [(f"nf4-{n}", jobs["lora"], n, nf4) for n in (1, 3)]
    cases += [("nf4-resumed", jobs["lora"], 2, nf4 | {"resume": "nf4-3"})]
    cases += [("dpo-resumed", jobs["dpo"], 2, {"resume": "dpo", "shard": False})]
    for kind in WITH_ANY_WORKERS:
        cases += [(f"{kind}-1", jobs[kind], 1, {"shard": False}), (f"{kind}-2", jobs[kind], 2, {"shard": False})]
        cases += [(f"{kind}-3", jobs[kind], 3, {}), (f"{kind}-resumed", jobs[kind], 2, {"resume": f"{kind}-3"})]
    return run_cases(tmp_path_factory, cases)


def run_cases(tmp_path_factory, cases):
    folder = tmp_path_factory.mktemp("sharded")
    torch.multiprocessing.spawn(workers.work, (folder, cases), nprocs=3)
    return lambda name: torch.load(folder / name / "outcome") | {"saved": folder / name / "saved"}


def column(outcome, name):
    return [report[name] for report in outcome["reports"] if name in report]


def assert_same_bytes(one, other):
    assert one["weights"].keys() == other["weights"].keys()
    assert all(torch.equal(weight, other["weights"][name]) for name, weight in one["weights"].items())
    assert one["reports"] == other["reports"][-len(one["reports"]) :]
    files = [{file.name: file.read_bytes() for file in each["saved"].glob("*.safetensors")} for each in (one, other)]
    assert files[0] == files[1] != {}


def tensor_names(folder):
    return sorted(name for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").offset_keys())


@pytest.mark.parametrize(("case", "family"), [*((family, family) for family in FAMILIES), ("inexact", "llama")])
def test_every_weight_follows_the_plain_loop_and_is_saved_as_the_base_was(outcome, model_of, case, family):
    actual, model = outcome(case), model_of(family)
    reference, val = plain.load(model), plain.encode(model, VAL)
    expected = plain.train(reference, plain.encode(model, ROWS), **TRAIN)
    assert actual["path"] == FAMILIES[family]
    assert column(actual, "loss") == pytest.approx([step["loss"] for step in expected], abs=1e-4)
    assert column(actual, "grad_norm") == pytest.approx([step["grad_norm"] for step in expected], rel=1e-3)
    final = plain.score(reference, val)[0].item()
    assert column(actual, "val_loss")[-1] == pytest.approx(final, abs=1e-4)
    assert plain.score(plain.load(actual["saved"]), val)[0].item() == pytest.approx(final, abs=1e-4)
    assert tensor_names(actual["saved"]) == tensor_names(model)


def test_lora_follows_the_plain_loop_from_the_unsharded_start(outcome, jobs, llama):
    actual, val = outcome("lora-plain"), plain.encode(llama, VAL)
    reference = sessions.fresh(jobs["lora-plain"], recorded=sessions.EAGER).trainer.model.module
    expected = plain.train(reference, plain.encode(llama, ROWS), **TRAIN)
    assert column(actual, "loss") == pytest.approx([step["loss"] for step in expected], abs=1e-4)
    loaded = PeftModel.from_pretrained(plain.load(llama), actual["saved"])
    assert plain.score(loaded, val)[0].item() == pytest.approx(plain.score(reference, val)[0].item(), abs=1e-4)


def test_shared_prefixes_under_dropout_give_the_same_bytes_on_any_number_of_workers(outcome):
    assert_same_bytes(outcome("alike-1"), outcome("alike-3"))


@pytest.mark.parametrize("kind", ["lora", "dropout"])
@pytest.mark.parametrize("way", ["2", "1", "3-then-2", "1-then-3"])
def test_the_bytes_are_the_same_on_any_number_of_workers_and_after_a_resume(outcome, kind, way):
    one, other = outcome(f"{kind}-{way}"), outcome(f"{kind}-3")
    assert_same_bytes(one, other)
    assert len(column(one, "loss")) == 8 - workers.SAVED_AFTER * ("then" in way)


@pytest.mark.parametrize(("precision", "like"), [("bf16", "lora-3"), ("fp16", "llama")])
def test_half_precision_keeps_the_promise_and_stays_near_fp32(outcome, precision, like):
    half = outcome(f"{precision}-2")
    assert_same_bytes(half, outcome(f"{precision}-1"))
    assert half["path"] == "fast"
    assert bool(column(half, "skipped")) == (precision == "fp16")
    first_update = next(report for report in half["reports"] if "grad_norm" in report)
    assert first_update["grad_norm"] == pytest.approx(column(outcome(like), "grad_norm")[0], rel=0.5)
    assert column(half, "loss")[0] == pytest.approx(column(outcome(like), "loss")[0], rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shard"), TAUGHT)
def test_distillation_follows_the_plain_loop_with_the_same_bytes_on_any_number_of_workers(
    outcome_of_method, llama, gemma, kind, shard
):
    alone, *others = (outcome_of_method(f"{kind}-{n}-{shard}") for n in (1, 2, 3))
    for other in [*others, outcome_of_method(f"{kind}-3-{not shard}")]:
        assert_same_bytes(other, alone)
    loss_of = plain.distilled_from(plain.load(gemma), top_k=8 if kind == "cached" else None)
    expected = plain.train(plain.load(llama), plain.encode(llama, ROWS), **TRAIN, loss_of=loss_of)
    tolerance = 5e-3 if kind == "cached" else 1e-4
    assert column(alone, "loss") == pytest.approx([step["loss"] for step in expected], abs=tolerance)


@pytest.mark.slow
def test_a_teacher_is_sharded_too_even_on_the_plain_path(outcome_of_method, model_of, llama):
    loss_of = plain.distilled_from(plain.load(model_of("bloom")))
    expected = plain.train(plain.load(llama), plain.encode(llama, ROWS), **TRAIN, loss_of=loss_of)
    assert column(outcome_of_method("plainly-taught"), "loss") == pytest.approx(
        [step["loss"] for step in expected], abs=1e-4
    )
    assert outcome_of_method("taught-3-True")["most_teacher_layers_gathered"] == 1


def test_a_run_on_the_plain_path_resumes_on_it_with_no_check(outcome):
    assert_same_bytes(outcome("unproven"), outcome("bloom"))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *((f"{kind}-replicated", sharded) for kind, sharded in REPLICATED.items()),
        ("unsharded", "llama"),  # this and the next change sides in the middle of the run
        ("into-shards", "dropout-replicated"),
    ],
)
def test_sharding_changes_no_byte_in_fp32(outcome, one, other):
    assert_same_bytes(outcome(one), outcome(other))


def test_a_worker_holds_one_layer_at_a_time_and_its_share_of_the_optimizer(outcome):
    assert outcome("llama")["most_layers_gathered"] == 1
    assert outcome("llama")["share_of_moments"] == pytest.approx(1 / 3, abs=0.02)


def test_only_the_text_models_shards_are_trained(outcome, jobs):
    before = sessions.fresh(jobs["tower"]).trainer.model.trained
    changed = {name for name, weight in outcome("tower")["weights"].items() if not weight.equal(before[name])}
    assert changed == {name for name in before if "language_model" in name} == before.keys()


def test_one_workers_bad_gradient_stops_them_all(outcome):
    assert outcome("poisoned")["error"].startswith("Step 1: a gradient is NaN")


@pytest.mark.parametrize(("sharded", "replicated"), [("lora-3", "lora-replicated"), ("bloom", "bloom-replicated")])
def test_sharded_workers_give_the_same_answers(outcome, sharded, replicated):
    assert column(outcome(sharded), "val_chrf") == column(outcome(replicated), "val_chrf")
    assert any(column(outcome(sharded), "val_chrf"))


@pytest.mark.slow
@pytest.mark.parametrize(("one", "other"), [*((f"{kind}-alone", kind) for kind in PREFERRING), ("dpo-resumed", "dpo")])
def test_preference_tuning_gives_the_same_bytes_on_any_workers(outcome_of_method, one, other):
    assert_same_bytes(outcome_of_method(one), outcome_of_method(other))


@pytest.mark.slow
def test_qlora_has_the_same_bytes_on_any_workers_and_after_a_resume(outcome, outcome_of_method):
    assert_same_bytes(outcome_of_method("nf4-1"), outcome_of_method("nf4-3"))
    assert_same_bytes(outcome_of_method("nf4-resumed"), outcome_of_method("nf4-1"))
    assert column(outcome_of_method("nf4-1"), "loss") != column(outcome("lora-1"), "loss")


@pytest.mark.slow
@pytest.mark.parametrize("kind", WITH_ANY_WORKERS)
@pytest.mark.parametrize("way", ["2", "3", "resumed"])
def test_each_other_objective_keeps_the_promise_sharded_or_not(outcome_of_method, kind, way):
    assert_same_bytes(outcome_of_method(f"{kind}-{way}"), alone := outcome_of_method(f"{kind}-1"))
    assert any(column(alone, "grad_norm"))


def test_moments_in_bf16_give_the_same_bytes_on_any_workers_and_after_a_resume(outcome):
    for other in ("moments-alone", "moments-resumed"):
        assert all(map(torch.equal, outcome("moments-3")["weights"].values(), outcome(other)["weights"].values()))
    assert outcome("moments-3")["most_layers_gathered"] == 2
    rounded, usual = (column(outcome(name), "loss") for name in ("moments-3", "llama"))
    assert rounded != usual and rounded == pytest.approx(usual, rel=2e-3)
