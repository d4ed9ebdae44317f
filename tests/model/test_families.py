"""Every family, with LoRA and with every weight: it trains as a plain loop does, and what leaves it loads."""

import functools
import json
import re
import shutil
import warnings

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests import families, plain, sessions, tiny
from tools import family_table
from truetune.export.floats import SHORT_NAMES
from truetune.export.merge.adapters import read_adapter
from truetune.export.merge.merging import check_merge
from truetune.export.merge.writing import write_merge
from truetune.export.trained import export_trained
from truetune.model.sampling.contract import Decoding, Prompt
from truetune.storage.location import locate
from truetune.train.device_metrics import Cost
from truetune.train.state import Snapshot, TrainState, load_state

ROWS = tiny.alike_rows(4)
TRAIN = {"batch_size": 2, "learning_rate": 1e-3, "lr_scheduler": "constant", "warmup_steps": 0}
NOT_TEXT = re.compile(r"vision|visual|projector|connector|mtp\.")
ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)\.")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: families.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr("truetune.model.forward.parity.LONG", ((24, 0),))


def export(session, folder):
    """Returns the folders of the adapter, if there is one, and of the model."""
    (folder := folder / "trained").mkdir()
    export_trained(session.trainer.model, session.config.trainer.model, folder)
    if not session.trainer.model.adapter:
        return None, folder
    (merged := folder.with_name("merged")).mkdir()
    merge = check_merge(
        session.planned.inputs.base,
        [read_adapter("adapter", folder)],
        SHORT_NAMES.get(session.config.trainer.model.dtype),
    )
    write_merge(merge, merged)
    assert merge.warnings == []
    return folder, merged


def with_adapter(model, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(model, folder, is_trainable=True)


def answers_as_transformers_does(session, model):
    """The prompts share an opening and pass any sliding window, and their answers end at different steps."""
    prompts = [Prompt([*range(20, 38), *range(50 + n, 51 + 3 * n)], room) for n, room in enumerate([3, 7, 5])]
    expected = {n: plain.generate(model, each.tokens, each.room, [0]) for n, each in enumerate(prompts)}
    answers = session.trainer.sampler(prompts, Decoding([0]))
    assert {index: answer.tokens for index, answer in answers.items()} == expected


def train_beside_a_plain_loop(tmp_path, base, family, lora, **sections):
    """Returns the session and the saved tensors that differ from the base's."""
    job = tiny.write_job(tmp_path, base, ROWS, lora=lora, train=TRAIN | {"shuffle": False}, **sections)
    session, model, examples = sessions.fresh(job), families.load(base, family), plain.encode(base, ROWS)
    if lora:
        (start := tmp_path / "start").mkdir()
        export_trained(session.trainer.model, session.config.trainer.model, start)
        model = with_adapter(model, start)
    steps, expected = (
        [session.trainer.step(step) for step in session.planned_steps("train")],
        plain.train(model, examples, **TRAIN),
    )
    assert [step.sums.means["loss"] for step in steps] == pytest.approx([each["loss"] for each in expected], rel=1e-4)
    assert steps[0].grad_norm == pytest.approx(expected[0]["grad_norm"], rel=1e-4)

    assert Cost.of(session.trainer.model).of_step(steps[0].step) > 0  # which only a run on a GPU asks for
    adapter, saved = export(session, tmp_path)
    if lora:
        answers_as_transformers_does(session, families.load(saved, family))
    with torch.no_grad():
        trained = torch.cat(
            [session.trainer.forward([each]).logits(slice(None)) for each in sessions.examples(session.planned)]
        )
        for loaded in filter(
            None, [families.load(saved, family), lora and with_adapter(families.load(base, family), adapter)]
        ):
            torch.testing.assert_close(plain.supervised_logits(loaded.eval(), examples), trained, rtol=1e-4, atol=1e-4)
    before, after = (load_file(each / "model.safetensors") for each in (base, saved))
    configs = [json.loads((each / "config.json").read_text()) for each in (base, saved)]
    assert (after.keys(), configs[1]["architectures"]) == (before.keys(), configs[0]["architectures"])
    return session, [name for name in before if not before[name].equal(after[name])]


@pytest.mark.parametrize(
    "lora", [{"r": 2, "dropout": 0}, pytest.param(None, marks=pytest.mark.slow)], ids=["lora", "every weight"]
)
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family(tmp_path, folder_of, family, lora):
    session, changed = train_beside_a_plain_loop(tmp_path, folder_of(family), family, lora)
    assert family_table.documented()[family] == family_table.row_of(session), "Run `make generated`."
    assert session.environment["fallbacks"] == ""
    assert changed and not any(map(NOT_TEXT.search, changed))
    assert not any(map(NOT_TEXT.search, session.trainer.model.trained))
    if lora:
        assert not any(ROUTER.search(name) or ".experts." in name for name in changed)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4", "nemotron_h", "qwen3_5_moe"]
)
def test_lora_on_the_experts(tmp_path, folder_of, family):
    _, changed = train_beside_a_plain_loop(tmp_path, folder_of(family), family, {"r": 2, "dropout": 0, "experts": True})
    assert any(".experts." in name for name in changed) and not any(map(ROUTER.search, changed))


@pytest.mark.parametrize("experts", [False, True])
def test_the_default_dropout_reaches_a_mixtures_linear_layers(tmp_path, folder_of, experts):
    session = sessions.fresh(tiny.write_job(tmp_path, folder_of("deepseek_v3"), ROWS, lora={"experts": experts}))
    shared = session.trainer.model.module.model.layers[1].mlp.shared_experts
    assert (shared.up_proj.lora_dropout["default"].p, session.environment["path"]) == (0.05, "fast")


@pytest.mark.parametrize(
    ("family", "setting", "cause"),
    [
        ("llama", "lora.experts=true", "has no stacked experts"),
        ("qwen3_moe", "lora.target_modules=[q_proj,up_proj]", "set lora.experts to true"),
        ("gemma3", "lora.target_modules=[fc1]", "the text model of"),
    ],
)
def test_a_target_that_the_text_model_lacks_is_refused(cli, tmp_path, folder_of, family, setting, cause):
    assert cause in cli("check", tiny.write_job(tmp_path, folder_of(family), ROWS, lora={}), setting).refusal()


def test_a_named_target_is_the_text_models_alone(tmp_path, folder_of):
    lora = {"r": 2, "dropout": 0, "target_modules": ["q_proj"]}
    _, changed = train_beside_a_plain_loop(tmp_path, folder_of("gemma3"), "gemma3", lora)
    assert len(changed) == 2 and all("language_model" in name for name in changed)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "llama4", "gpt_oss", "nemotron_h"])
def test_sharding_and_activation_checkpointing_change_no_byte(tmp_path, folder_of, group_of_one, family):
    job, saved = tiny.write_job(tmp_path, folder_of(family), ROWS, train=TRAIN), []
    for both in (False, True):
        session = sessions.fresh(job, f"cluster.shard={both}", f"train.activation_checkpointing={both}")
        sessions.train(session)
        (folder := tmp_path / str(both)).mkdir()
        saved.append((session.environment["path"], (export(session, folder)[1] / "model.safetensors").read_bytes()))
    assert saved[0] == saved[1]


@pytest.mark.parametrize(
    ("family", "lora"), [("qwen3_5", {}), ("llama4", {"target_modules": ["q_proj"]}), ("gemma3", None)]
)
def test_a_checkpoint_as_an_earlier_release_stored_it_resumes(tmp_path, folder_of, family, lora):
    """It had the names of the text model alone, or else a tower's moments too."""
    job = tiny.write_job(tmp_path, folder_of(family), ROWS, lora=lora, train=TRAIN)
    sessions.begin_as_release_0_2(job)
    shutil.copytree("runs/tiny", "copy")
    whole, resumed = sessions.begin(job), sessions.begin(job, "output=copy")
    assert not any(map(NOT_TEXT.search, whole.trainer.model.trained))
    first, second = whole.planned_steps("train")
    whole.trainer.step(first)
    snapshot, part = Snapshot.of(whole.trainer, TrainState()), "" if family == "gemma3" else "language_model."
    files = {file: {name.replace(part, ""): x for name, x in each.items()} for file, each in snapshot.tensors.items()}
    files["optimizer.safetensors"]["model.multi_modal_projector.weight/step"] = torch.ones(())
    Snapshot(files, snapshot.state).write(tmp_path)
    load_state(resumed.trainer, locate(tmp_path))
    assert whole.trainer.step(second) == resumed.trainer.step(second)
    assert sessions.weights(whole).equal(sessions.weights(resumed))
