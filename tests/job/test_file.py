from pathlib import Path

import pytest

from truetune.errors import InputError
from truetune.job.file import load_job

MINIMAL = "name: a\nmodel:\n  name: m\ndata:\n  train: {path: t.jsonl}\n"


def load(text, *overrides):
    Path("job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_job(Path("job.yaml"), overrides)


def test_defaults():
    job = load(MINIMAL + "lora: {}\ntrain:\n")
    assert job.output == "runs/a"
    assert job.lora.model_dump() == {
        "r": 16,
        "alpha": 32,
        "dropout": 0.05,
        "target_modules": "all-linear",
        "exclude_modules": None,
        "modules_to_save": None,
        "experts": False,
        "use_rslora": False,
        "use_dora": False,
    }
    assert (job.data.max_seq_len, job.train.batch_size, job.train.learning_rate) == (1024, 8, 2e-4)


def test_the_default_rate_follows_lora_even_when_an_override_changes_that():
    assert load(MINIMAL).train.learning_rate == 2e-5
    assert load(MINIMAL, "lora.r=4").train.learning_rate == 2e-4
    assert load(MINIMAL + "lora: {}", "lora=null").train.learning_rate == 2e-5
    assert load(MINIMAL, "train.learning_rate=2e-4").train.learning_rate == 2e-4


def test_overrides_are_typed_by_their_key():
    job = load(
        MINIMAL,
        *("name=007", "output=a b#c: d=e", "cluster.workers=3", "train.shuffle=false", "train.max_steps=null"),
        *("lora.target_modules=[v_proj, q_proj]", "data.val.path=v.jsonl", "data.train.sha256=" + "0A" * 32),
    )
    assert (job.name, job.output, job.cluster.workers, job.train.shuffle) == ("007", "a b#c: d=e", 3, False)
    assert (job.lora.target_modules, job.train.max_steps) == (["q_proj", "v_proj"], None)
    assert (job.data.val.path, job.data.train.path, job.data.train.sha256) == ("v.jsonl", "t.jsonl", "0a" * 32)


@pytest.mark.parametrize(
    "saved",
    [b"\xef\xbb\xbf" + MINIMAL.encode(), MINIMAL.replace("\n", "\r\n"), MINIMAL.rstrip(), f"---\n{MINIMAL}\n\n"],
)
def test_files_as_people_save_them(saved):
    assert load(saved) == load(MINIMAL)


def test_a_name_may_hold_joiners():
    assert load(MINIMAL.replace("name: a", "name: می\u200cشود")).name == "می\u200cشود"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 10))


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (MINIMAL + "train:\n  epoch: 2", [], 'job.yaml line 7: unknown key "train.epoch". Did you mean train.epochs?'),
        (MINIMAL + "batch_size: 2", [], "Did you mean train.batch_size?"),
        (MINIMAL + "train.epochs: 2", [], "Nest it: train: {epochs: ...}"),
        (MINIMAL.replace("model", "modle"), [], 'line 2: unknown key "modle". Did you mean model?'),
        (MINIMAL, ["cluster.worker=3"], 'override "cluster.worker=3": unknown key "cluster.worker". Did you'),
        (MINIMAL, ["clustr.workers=3"], 'override "clustr.workers=3": unknown key "clustr". Did you mean cluster?'),
        (MINIMAL, ["cluster.workers=[3, 2]"], "a range from the fewest to the most"),
        (MINIMAL, ["cluster.workers=[0, 2]"], "a range from the fewest to the most"),
        (MINIMAL, ["name=" + "訓" * 90], "at most 255 bytes"),
        (MINIMAL, ["model.name=" + "x" * 300], "at most 255 bytes"),
        (MINIMAL, ["train.epochs"], "isn't key=value"),
        (MINIMAL, ["train.batch_size=0"], 'train.batch_size is "0", but it must be greater than or equal to 1'),
        (MINIMAL + "train: {epochs: true}", [], 'line 6: train.epochs is "true", but it must be a valid integer'),
        (MINIMAL + "train: {learning_rate: nan}", [], "must be a finite number"),
        (MINIMAL + "train: {precision: fp8}", [], "'auto', 'bf16', 'fp16' or 'fp32'"),
        (MINIMAL + "train: {precision: bf16-cpu}", [], "it must be bf16, which is the name for CPUs too"),
        (MINIMAL + "lora: true", [], "must be a section with keys such as r"),
        (MINIMAL + "name: b", [], 'line 6: the key "name" is already on line 1'),
        (MINIMAL + "distill: {alpha: 1}", [], "distill.teacher is missing"),
        (MINIMAL + "distill: {teacher: big}", [], "must be a section with keys such as name"),
        (MINIMAL + "distill: {teacher: {name: b}, alpha: 70}", [], "less than or equal to 1"),
        (MINIMAL + "distill: {teacher: {name: b}, topk: 8}", [], "Did you mean distill.top_k?"),
        (MINIMAL, ["model.config.n_layer=2"], "needs model.from_scratch: true"),
        (MINIMAL + "lora: {}", ["model.from_scratch=true"], "leaves no trained model to adapt"),
        (MINIMAL + "output: https://host/a", [], "not a web address"),
        (MINIMAL + "output: s3://id:se/cret@bucket/a", [], '"s3://***@bucket/a", but it must hold no credentials'),
        (
            MINIMAL,
            ["data.val=abfs://c/v?sig=x"],
            'override "data.val=abfs://c/v?***": data.val.path is "abfs://c/v?***"',
        ),
        (MINIMAL.replace("name: a\n", ""), [], "job.yaml: name is missing"),
        (MINIMAL.replace("  name", "\tname"), [], "line 3: not valid YAML"),
        (MINIMAL.encode("utf-16"), [], "line 1: the bytes aren't UTF-8"),
        ("", [], "holds no keys"),
        ("a: " + "[" * 5000, [], "nested over 16 deep"),
        ("a: &a [*a]", [], "nested over 16 deep"),
        (BOMB, [], "over 10,000 values"),
        ("#" * 300_000, [], "over 256 KiB"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_refusals(text, overrides, message):
    with pytest.raises(InputError) as refusal:
        load(text, *overrides)
    assert message in str(refusal.value)


def test_a_section_with_no_keys_takes_its_defaults():
    job = load(MINIMAL + "lora:\n  # r: 8\npreference:\nexport:\n")
    assert (job.lora.r, job.preference.loss, job.export.gguf) == (16, "dpo", "q8_0")
    assert load(MINIMAL + "lora: null").lora is load(MINIMAL + "lora:", "lora=null").lora is None
    with pytest.raises(InputError, match=r"grpo\.rewards is missing"):
        load(MINIMAL + "grpo:")


@pytest.mark.parametrize("override", ["lora=", "output= ", "train.max_steps="])
def test_an_override_with_no_value_is_refused(override):
    with pytest.raises(InputError, match="has no value, as when a shell's variable isn't set"):
        load(MINIMAL + "lora: {}", override)


@pytest.mark.parametrize(
    "text", ["output: ${HOME}/runs", "output: $(pwd)/runs", "output: $HOME/runs", "eval: {metrics: ['${DIR}/a.py:f']}"]
)
def test_a_variable_in_a_path_is_refused(text):
    with pytest.raises(InputError, match="a job file has no variables"):
        load(MINIMAL + text)


def test_a_dollar_that_is_no_variable_is_taken():
    Path("$RECYCLE").mkdir()
    assert load(MINIMAL, "output=$RECYCLE", "name=under $5 or US$ten", "data.prompt_template=${price}").output


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ("lora={}", 2e-4),
        ("lora=null", 2e-5),
        ("lora={} preference={}", 5e-5),
        ("preference={}", 1e-6),
        ("lora={} grpo.rewards=f1", 1e-5),
        ("grpo.rewards=f1", 1e-6),
        ("model.from_scratch=true", 6e-4),
        ("preference={} train.learning_rate=2e-4", 2e-4),
    ],
)
def test_the_rate_follows_from_the_method(overrides, rate):
    assert load(MINIMAL, *overrides.split()).train.learning_rate == rate


def test_beta_follows_from_the_loss_and_patience_keeps_the_best():
    assert [load(MINIMAL, f"preference.loss={loss}").preference.beta for loss in ("dpo", "simpo")] == [0.1, 2]
    assert load(MINIMAL, "preference={loss: simpo, beta: 0.1}").preference.beta == 0.1
    assert [load(MINIMAL, "train.patience=2", *more).train.keep for more in ([], ["train.keep=last"])] == [
        "best",
        "last",
    ]
