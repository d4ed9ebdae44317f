"""Hints for the names of TRL, Axolotl and LLaMA-Factory, and `truetune init --from`."""

import json
import shlex
from pathlib import Path

import pytest

from tests import chat_shapes, tiny
from tests.commands import ROOT
from truetune.errors import InputError
from truetune.job import other_names
from truetune.job.file import known_keys, load_job

DEMO = ROOT / "jobs" / "demo.yaml"
ALPACA = [{"instruction": each["prompt"], "input": "", "output": each["target"]} for each in tiny.rows(20)]
AXOLOTL = """
base_model: {model}
load_in_8bit: false
datasets:
  - path: alpaca.json
    type: alpaca
  - path: "it's $(here).jsonl"
    type:
      field_instruction: q
      field_output: a
      format: "Q: {{instruction}}\\nA:"
val_set_size: 0.2
output_dir: ./outputs/lora
sequence_len: 256
sample_packing: true
adapter: lora
lora_r: 4
lora_alpha: 8
lora_target_linear: true
lora_model_dir:
wandb_project:
gradient_accumulation_steps: 3
micro_batch_size: 2
num_epochs: 1.5
optimizer: adamw_bnb_8bit
learning_rate: 0.0003
warmup_ratio: 0.1
flash_attention: true
hub_model_id: me/mine
special_tokens: {{pad_token: x}}
"""


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("train.lr", "Did you mean train.learning_rate?"),
        ("num_train_epochs", "Did you mean train.epochs?"),
        ("lora.rank", "Did you mean lora.r?"),
        ("cutoff_len", "Did you mean data.max_seq_len?"),
        ("train.per_device_train_batch_size", "2 * 4 * 8 = 64"),
        ("train.gradient_accumulation_steps", "2 * 4 * 8 = 64"),
        ("train.bf16", "Set train.precision"),
        ("sample_packing", "Delete it. Examples are always packed"),
        ("grpo.beta", "grpo.kl"),
        ("distill.teacher.model_name_or_path", "Did you mean distill.teacher.name?"),
        ("train.temperature", "Did you mean distill.temperature or grpo.temperature?"),
    ],
)
def test_another_trainers_name_gets_its_own_hint(cli, override, hint):
    assert hint in cli("check", DEMO, f"{override}=1").refusal()


def test_every_alias_leads_to_a_key_that_exists():
    assert set(other_names.SAME.values()) <= set(map(".".join, known_keys()))


def test_a_merge_key_takes_in_another_section_whose_keys_give_way():
    text = "name: a\ndata: {train: b}\nmodel: &m {name: c, trust_remote_code: true}\ndistill:\n  teacher:\n"
    Path("job.yaml").write_text(text + "    name: d\n    <<: [*m, {trust_remote_code: false, revision: e}]\n")
    teacher = load_job(Path("job.yaml")).distill.teacher
    assert (teacher.name, teacher.trust_remote_code, teacher.revision) == ("d", True, "e")
    for faulty, message in ("<<: 3", "line 6: `<<` takes a section's anchor"), ("<<: &x {<<: *x}", "nested over 16"):
        Path("job.yaml").write_text(f"{text}    {faulty}\n")
        with pytest.raises(InputError, match=message):
            load_job(Path("job.yaml"))


def test_a_section_that_takes_in_another_gets_a_pin_of_its_own(cli, llama):
    pins = [tiny.write_manifest(Path(name), tiny.rows(2, name))["sha256"] for name in "tv"]
    text = f"name: a\nmodel: {{name: {llama}}}\ndata:\n  train: &t {{path: t, sha256: x}}\n  val: {{<<: *t, path: v}}\n"
    Path("job.yaml").write_text(text)
    assert cli("pin", "job.yaml").returncode == 0
    assert [pin.sha256 for pin in load_job(Path("job.yaml")).data.pins.values()] == pins


def test_settings_that_look_like_ours_and_arent(cli):
    text = "base_model: a\nwarmup_steps: 0\nlr_scheduler: constant_with_warmup\nbatch_size: 6\nmicro_batch_size: 2\n"
    text += "datasets: [{path: b, type: completion, split: 'train[:50]'}]\n"
    Path("theirs.yml").write_text(text + "test_datasets: [{path: d, type: completion, split: test}]")
    report, job = cli("init", "--from", "theirs.yml").stdout, load_job(Path("jobs/theirs.yaml"))
    assert (job.train.warmup_ratio, job.train.lr_scheduler, job.train.batch_size, job.data.val) == (
        0,
        "constant",
        6,
        None,
    )
    assert 'validation on: "d"' in report
    assert "--split=train --limit=50 --text=text -- b" in Path("jobs/theirs-import.sh").read_text()


def converted(cli, text, *flags):
    """Runs the conversion and its script. Returns the report and the job."""
    Path("theirs.yml").write_text(text)
    outcome = cli("init", "--from", "theirs.yml", *flags)
    assert outcome.returncode == 0, outcome.stderr
    for line in Path("jobs/theirs-import.sh").read_text().splitlines()[2:]:
        assert (done := cli(*shlex.split(line)[1:])).returncode == 0, done.stderr
    return outcome.stdout, load_job(Path("jobs/theirs.yaml"))


def test_an_axolotl_config_becomes_a_job_that_checks_and_every_key_is_accounted_for(cli, llama):
    Path("alpaca.json").write_text(json.dumps(ALPACA))
    Path("it's $(here).jsonl").write_text("".join(json.dumps({"q": word, "a": " cat"}) + "\n" for word in tiny.WORDS))
    report, job = converted(cli, AXOLOTL.format(model=llama), "--gpus=4")
    assert (job.train.batch_size, job.cluster.workers, job.data.max_seq_len) == (24, 4, 256)
    assert (job.lora.r, job.lora.alpha, job.lora.dropout, job.lora.target_modules) == (4, 8, 0, "all-linear")
    assert (job.train.learning_rate, job.train.warmup_ratio, job.train.lr_min_factor) == (3e-4, 0.1, 0)
    lost = report.partition("Not carried over:\n")[2].partition("Carried over")[0].splitlines()
    assert {line.split(":")[0].strip() for line in lost} == {"hub_model_id"}
    assert (job.train.epochs, [pin.repeat for pin in job.data.train]) == (1, [1.5, 1.5])
    assert "special_tokens, load_in_8bit, sample_packing, flash_attention" in report
    checked = cli("check", "jobs/theirs.yaml", "--samples=40", "cluster=null")
    assert "Q: the\\nA:⟦ cat" in checked.stdout and "Below is an instruction" in checked.stdout


@pytest.mark.parametrize("stage", ["sft", "dpo", "pt"])
def test_a_llama_factory_config_takes_its_data_sets_from_their_list_and_keeps_its_defaults(cli, tmp_path, stage):
    chat_shapes.tokenizer(chat_shapes.CHATML).save_pretrained(tiny.save_model(tmp_path / "base", vocab_size=340))
    talk = [{"from": "human", "value": "the"}]
    answers = {side: {"from": "gpt", "value": word} for side, word in (("good", "cat"), ("bad", "dog"))}
    rows = {"a": ALPACA, "b": [{"q": "the", "r": "cat"}], "pairs": [{"talk": talk} | answers]}
    listed = {name: {"file_name": f"{name}.json"} for name in rows}
    listed["b"]["columns"] = {"prompt": "q", "response": "r"}
    listed["pairs"] |= {"ranking": True, "formatting": "sharegpt"}
    listed["pairs"]["columns"] = {"messages": "talk", "chosen": "good", "rejected": "bad"}
    Path("data").mkdir()
    for name, content in (rows | {"dataset_info": listed}).items():
        Path(f"data/{name}.json").write_text(json.dumps(content))
    names = {"sft": "a, b", "dpo": "pairs", "pt": "a"}[stage]
    text = f"model_name_or_path: base\nstage: {stage}\ndataset: {names}\nmax_samples: 5\npref_beta: 0.3\n"
    text += "template: chatml\npacking: false\n"
    _, job = converted(cli, text + "lora_target: q_proj,v_proj\ndeepspeed: z3.json\n")
    assert (job.lora.r, job.lora.alpha, job.lora.target_modules, job.cluster.shard) == (
        8,
        16,
        ["q_proj", "v_proj"],
        True,
    )
    assert (job.train.epochs, job.train.learning_rate, job.train.lr_scheduler) == (3, 5e-5, "linear")
    assert (job.preference and job.preference.beta) == (0.3 if stage == "dpo" else None)
    assert job.model.chat_template == (None if stage == "pt" else "chatml")
    assert f"examples           { {'sft': 6, 'dpo': 1, 'pt': 5}[stage] }\n" in cli("check", "jobs/theirs.yaml").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: ours", "isn't a config of Axolotl"),
        ("base_model: a\nrl: kto", 'its method, "kto", isn\'t one that is converted'),
        ("base_model: a", "it names no data set"),
        ("base_model: a\ndatasets: [b]", "datasets.0 is"),
        ("base_model: a\ndatasets: [{path: b}]\nmicro_batch_size: auto", 'micro_batch_size is "auto"'),
        ("model_name_or_path: a\nstage: ppo", '"ppo" isn\'t one that'),
        ("model_name_or_path: a\ndataset: b", "dataset_info.json, which lists its data sets, isn't there"),
    ],
)
def test_a_config_that_would_train_something_else_is_refused_and_nothing_is_written(cli, text, message):
    Path("theirs.yml").write_text(text)
    assert message in cli("init", "--from", "theirs.yml").refusal()
    assert not Path("jobs").exists()


def test_a_configs_text_stays_in_the_jobs_comments(cli):
    text = 'base_model: a\ndatasets: [{path: b, type: alpaca}]\nsave_steps: "x\\nlora: {}\\n#"'
    Path("theirs.yml").write_text(text)
    assert "save_steps" in cli("init", "--from", "theirs.yml").stdout
    assert load_job(Path("jobs/theirs.yaml")).lora is None


SECRETS = """
hf_hub_token: hunter2
wandb_api_key: hunter2
resume_from_checkpoint: s3://id:hunter2@bucket/a
mlflow_tracking_uri: postgresql://me:a/hunter2@db/x?sslpassword=hunter2
mlflow_experiment_name: see https://host/a?k=hunter2 too
"""
REFUSED_SECRETS = """
anything: hunter2
pin: 20242024
nested: {a: [{b: hunter2}]}
optimizer: {name: adam, key: hunter2}
lora_r: [hunter2]
chat_template_kwargs: {enable_thinking: false, key: hunter2}
https://me:hunter2@host: 1
"""


@pytest.mark.parametrize(
    "start",
    [
        "base_model: a\nadapter: lora\n"
        "datasets: [{path: 's3://id:hun ter/hunter2@bucket/a?sig=hunter2', type: alpaca}]",
        "model_name_or_path: a\ndataset: b",
        "model_name_or_path: a\ndataset_name: s3://id:hunter2@bucket/a",
    ],
)
def test_no_secret_of_a_config_is_printed_or_written(cli, start):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps({"b": {"hf_hub_url": "s3://id:hunter2@bucket/a"}}))
    Path("theirs.yml").write_text(start + SECRETS + REFUSED_SECRETS)
    refused = cli("init", "--from", "theirs.yml")
    assert refused.returncode and "anything: ***." in refused.stderr and "chat_template_kwargs.key" in refused.stderr
    Path("theirs.yml").write_text(start + SECRETS)
    outcome, job = cli("init", "--from", "theirs.yml"), load_job(Path("jobs/theirs.yaml"))
    script = Path("jobs/theirs-import.sh").read_text()
    everything = refused.stderr + outcome.stdout + outcome.stderr + script + Path("jobs/theirs.yaml").read_text()
    assert "hunter2" not in everything and "20242024" not in everything
    assert "hf_hub_token: ***." in outcome.stdout and "A URI in mlflow_tracking_uri is without" in outcome.stdout
    assert job.mlflow.tracking_uri == "postgresql://db/x" and "-- s3://bucket/a\n" in script


@pytest.mark.parametrize(
    "text",
    ["datasets: [[hunter2]]", "datasets: [{path: {token: hunter2}}]", "rl: {token: hunter2}", "password: *hunter2"],
)
def test_a_refused_config_is_not_quoted_in_bulk(cli, text):
    Path("theirs.yml").write_text(f"base_model: a\n{text}")
    assert "hunter2" not in cli("init", "--from", "theirs.yml").refusal()
