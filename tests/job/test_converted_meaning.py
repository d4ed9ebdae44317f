"""A converted job learns what its config did, or `truetune init --from` fails and names the setting."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from tests import chat_shapes, sessions, tiny
from tests.job.test_other_trainers import converted
from truetune.job.file import load_job

AXOLOTL = "base_model: a\ndatasets: [{path: b, type: chat_template}]\n"
AXOLOTL_PAIRS = "base_model: a\ndatasets: [{path: b, type: chatml.intel}]\n"
FACTORY = "model_name_or_path: base\ndataset: rows\n"
TRL = "model_name_or_path: base\ndataset_name: org/rows\n"
GRPO = TRL + "reward_funcs: [my.rewards.f]\n"
GKD = TRL + "teacher_model_name_or_path: b\n"


def write_rows(rows, **entry):
    Path("data").mkdir(exist_ok=True)
    Path("data/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("data/dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl"} | entry}))


def imported():
    return [json.loads(line) for line in Path("manifests/theirs-1-train.jsonl").read_text().splitlines()]


def init(cli, text, name="theirs"):
    write_rows([{"messages": [chat_shapes.user("a"), chat_shapes.assistant("b")]}])
    Path(f"{name}.yml").write_text(text)
    return cli("init", "--from", f"{name}.yml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (AXOLOTL, {"train.epochs": 1, "train.keep": "last", "train.lr_min_factor": 0}),
        (AXOLOTL_PAIRS + "rl: simpo", {"preference.sft_weight": 1, "preference.beta": 0.1}),
        (AXOLOTL_PAIRS + "rl: simpo\ncpo_alpha: 0", {"preference.sft_weight": 0, "model.chat_template": "chatml"}),
        (AXOLOTL + "val_set_size: 0.1\nload_best_model_at_end: true", {"train.keep": "best"}),
        (AXOLOTL + "lr_scheduler: constant\nwarmup_ratio: 0.1", {"train.warmup_ratio": 0}),
        (AXOLOTL + "max_steps: 10\nwarmup_steps: 5", {"train.warmup_ratio": 0.45}),
        (FACTORY + "stage: dpo\npref_loss: simpo\nlora_dropout: 0.1", {"preference.beta": 0.1, "lora.dropout": 0}),
        (FACTORY + "val_size: 0.1\nearly_stopping_steps: 2", {"train.patience": 2, "train.keep": "last"}),
        (TRL, {"train.learning_rate": 2e-5, "train.epochs": 3, "train.lr_scheduler": "linear", "lora": None}),
        (TRL + "num_processes: 2\naccelerate_config: zero3", {"train.batch_size": 16, "cluster.shard": True}),
        (TRL + "beta: 0.05", {"preference.loss": "dpo", "preference.beta": 0.05, "train.learning_rate": 1e-6}),
        (TRL + "loss_type: [sigmoid, sft]\nloss_weights: [1, 0.5]", {"preference.sft_weight": 0.5}),
        (TRL + "loss_type: simpo", {"preference.loss": "simpo", "preference.sft_weight": 1}),
        (GRPO + "num_generations: 4", {"train.batch_size": 2, "grpo.max_new_tokens": 512, "grpo.group_size": 4}),
        (GKD, {"distill.on_policy": True, "distill.max_new_tokens": 512}),
        (GKD + "lmbda: 0\nbeta: 0\ntemperature: 1", {"distill.alpha": 1, "distill.temperature": 1}),
    ],
)
def test_settings_and_their_trainers_defaults_are_carried_over(cli, text, expected):
    assert (outcome := init(cli, text)).returncode == 0, outcome.stderr
    job = load_job(Path("jobs/theirs.yaml")).model_dump()
    for key, value in expected.items():
        section, _, name = key.partition(".")
        assert (job[section][name] if name else job[section]) == value, key


@pytest.mark.parametrize(
    ("text", "named", "remedy"),
    [
        (AXOLOTL + "unheard_of: 1\noptimizer: muon", ["unheard_of", 'optimizer: "muon"'], AXOLOTL),
        (AXOLOTL + "dataloader_drop_last: true", ["dataloader_drop_last"], AXOLOTL + "dataloader_drop_last: false"),
        (AXOLOTL + "special_tokens: {eos_token: x}", ["special_tokens.eos_token"], None),
        (AXOLOTL + "chat_template: metharme", ['chat_template: "metharme"'], None),
        (AXOLOTL + "val_set_size: 0.1\nearly_stopping_patience: 1\nevals_per_epoch: 4", ["evals_per_epoch"], None),
        ("base_model: a\ndatasets: [{path: b, type: x, split: 'train[:5%]'}]", ["0.type", "0.split"], None),
        (FACTORY + "stage: pt", ['packing: "true", the default'], FACTORY + "stage: pt\npacking: false"),
        (FACTORY + "packing: true", ["neat_packing"], FACTORY + "packing: true\nneat_packing: true"),
        (FACTORY + "stage: dpo\nadapter_name_or_path: b", ["create_new_adapter"], None),
        (TRL + "use_peft: true", ["lora_target_modules"], TRL + "use_peft: true\nlora_target_modules: all-linear"),
        (TRL + "beta: 0.1\nloss_type: hinge\nlabel_smoothing: 0.1", ["loss_type", "label_smoothing"], None),
        (GRPO + "beta: 0.04\ntop_p: 0.9", ["top_p"], GRPO + "beta: 0.04\ntop_p: 1.0"),
        (GKD + "lmbda: 1", ['beta: "0.5", the default', "temperature"], GKD + "lmbda: 1\nbeta: 1\ntemperature: 1"),
        (
            "model_name_or_path: a\ndataset_name: data/rows.jsonl",
            ['assistant_only_loss: "false", the default'],
            "model_name_or_path: a\ndataset_name: data/rows.jsonl\nassistant_only_loss: true",
        ),
    ],
)
def test_any_other_setting_or_default_fails_the_command_by_name(cli, text, named, remedy):
    outcome = init(cli, text)
    assert outcome.returncode == 2 and all(each in outcome.stderr for each in named), outcome.stderr
    assert not Path("jobs").exists()
    assert not remedy or init(cli, remedy).returncode == 0


def test_a_trl_trainer_that_takes_anothers_keys_is_told_by_the_files_name(cli):
    assert '"rloo"' in init(cli, GRPO, "my_rloo").refusal()
    assert "TRL's dpo trainer" in init(cli, TRL, "dpo-after-sft").stdout


@pytest.fixture
def base(tmp_path):
    chat_shapes.tokenizer(chat_shapes.CHATML).save_pretrained(tiny.save_model(tmp_path / "base", vocab_size=340))
    return tmp_path / "base"


def test_llama_factory_joins_what_is_filled_of_instruction_and_input_by_one_line_break(cli, base):
    write_rows([{"instruction": a, "input": b, "output": "cat"} for a, b in (("a", "b"), ("c", ""), ("", "d"))])
    converted(cli, FACTORY)
    assert [row["messages"][0]["content"] for row in imported()] == ["a\nb", "c", "d"]


@pytest.mark.parametrize("is_declared", [False, True])
def test_llama_factory_reads_a_history_and_a_system_prompt_only_if_they_are_declared(cli, base, is_declared):
    row = {"instruction": "a", "input": "b", "output": "c", "system": "Be brief.", "history": [["d", "e"]]}
    columns = {"prompt": "instruction", "query": "input", "response": "output"}
    write_rows([row], columns=columns | ({"system": "system", "history": "history"} if is_declared else {}))
    Path("theirs.yml").write_text(FACTORY)
    assert ("mask_history" in cli("init", "--from", "theirs.yml").stderr) == is_declared
    converted(cli, FACTORY + f"mask_history: {is_declared}", "--overwrite")
    messages = imported()[0]["messages"]
    assert [each["content"] for each in messages] == [*(["Be brief.", "d", "e"] if is_declared else []), "a\nb", "c"]
    assert [each["content"] for each in messages if each.get("weight") == 0] == (["e"] if is_declared else [])


def test_nothing_is_put_between_a_prompt_and_its_completion(cli, base):
    write_rows([{"prompt": "Why?", "completion": "Because."}])
    converted(cli, "model_name_or_path: base\ndataset_name: data/rows.jsonl")
    assert (imported()[0]["prompt"], imported()[0]["target"]) == ("Why?", "Because.")


def test_axolotls_formats_reach_the_rows(cli, base):
    start = "base_model: base\ndatasets:\n- path: data/rows.jsonl\n  type: "
    write_rows([{"q": "a", "good": "b", "bad": "c"}])
    fields = "field_prompt: q, field_chosen: good, field_rejected: bad"
    converted(cli, start + f"{{{fields}, prompt_format: \"Q: {{prompt}}\\n\", chosen_format: '{{chosen}}.'}}\nrl: dpo")
    assert [imported()[0][key] for key in ("prompt", "chosen", "rejected")] == ["Q: a\n", "b.", "c"]
    Path("manifests/theirs-1-train.jsonl").unlink()
    write_rows([{"instruction": "a", "output": "b"} | more for more in ({"input": "c"}, {"system": "Be brief. "})])
    converted(cli, start + "{format: '{input}: {instruction} ', no_input_format: '{instruction}? '}", "--overwrite")
    assert [row["prompt"] for row in imported()] == ["c: a ", "Be brief. a? "]


@pytest.mark.parametrize("is_new", [False, True])
def test_llama_factorys_adapter_is_trained_on_as_it_is_or_merged_under_a_new_one(cli, base, is_new):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    settings = LoraConfig(r=4, lora_alpha=4, lora_dropout=0.1, target_modules=["q_proj"], init_lora_weights=False)
    model, tokens = get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).eval(), torch.arange(9)[None]
    model.save_pretrained("old")
    write_rows([{"instruction": "the", "input": "", "output": "cat"}])
    _, job = converted(cli, FACTORY + f"adapter_name_or_path: old\ncreate_new_adapter: {is_new}\nlora_rank: 2")
    assert cli("check", "jobs/theirs.yaml").returncode == 0
    if is_new:
        assert (job.model.adapter, job.lora.r) == (None, 2)
        merged = AutoModelForCausalLM.from_pretrained(job.model.name)
        torch.testing.assert_close(merged(tokens).logits, model(tokens).logits, atol=1e-3, rtol=1e-3)
    else:
        assert (job.model.adapter, job.lora.dropout) == ("old", 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_converted_job_has_the_losses_of_trls_own_script(cli, llama, method, monkeypatch):
    """The config leaves the schedule, the epochs and the clipping to TRL's defaults."""
    script = pytest.importorskip(f"trl.scripts.{method}")
    if method == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["target"]} for row in tiny.rows(14)]
    else:
        rows = [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in tiny.preference_rows(14)]
    Path("rows").mkdir()
    Path("rows/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"model_name_or_path": str(llama), "dataset_name": "rows", "learning_rate": 1e-3, "weight_decay": 0.1}
    config |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
    config |= {"train_sampling_strategy": "sequential", "use_cpu": True, "bf16": False, "report_to": "none"}
    config |= {"output_dir": "trl", "save_strategy": "epoch"} | ({"beta": 0.05} if method == "dpo" else {})
    converted(cli, yaml.safe_dump(config))
    ours = [step["loss"] for step in sessions.train(sessions.fresh(Path("jobs/theirs.yaml")))]

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("datasets").absolute())
    script.main(*script.make_parser().parse_args_and_config(["--config", "theirs.yml"]))
    history = json.loads(Path("trl/checkpoint-12/trainer_state.json").read_text())["log_history"]
    theirs = [each["loss"] for each in history]
    print(
        method, "first and last", ours[0], ours[-1], "gap", max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    )
    assert ours == pytest.approx(theirs, abs=1e-4) and ours[-1] < 0.9 * ours[0]
