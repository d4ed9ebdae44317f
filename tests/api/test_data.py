"""The public data steps, against a job's own and against transformers."""

import json

import pytest

import truetune
from tests import plain, sessions, tiny

ROWS = [*tiny.rows(13), tiny.row("long", "x" * 99, metadata={"a": 1}), tiny.text_row("text", "the cat " * 50)]


def test_the_steps_give_a_jobs_batches_rejections_and_losses(tmp_path, llama):
    train = {"learning_rate": 0.003, "seed": 17}
    data = {"max_seq_len": 40, "overlength": "exclude"}
    job = tiny.write_job(tmp_path, llama, ROWS, data=data, train=train | {"batch_size": 4, "epochs": 2})
    session, pin = sessions.fresh(job), json.loads(job.read_text())["data"]["train"]
    rows = truetune.load_manifest(tmp_path / "train.jsonl", pin["sha256"].upper())
    assert (rows[-2].id, rows[-2].metadata) == ("long", {"a": 1})
    accepted, rejected = truetune.tokenise(rows, tiny.tokenizer(), max_seq_len=40)
    assert rejected == list(map(json.loads, session.planned.data.rejections)) != []

    loader = [truetune.collate(batch) for epoch in (1, 2) for batch in truetune.batches(accepted, 4, 17, epoch)]
    planned = [
        sorted(example.id for pack in step.packs for example in pack.examples)
        for step in session.planned_steps("train")
    ]
    assert [sorted(batch["example_ids"]) for batch in loader] == planned
    trainer = truetune.LanguageModelTrainer(plain.load(llama), **train)
    trainer.train(loader)
    assert [step["loss"] for step in trainer.history] == pytest.approx(
        [step["loss"] for step in sessions.train(session)], rel=1e-5
    )


def test_a_collated_batch_is_what_transformers_expects_even_if_pad_is_eos(tmp_path, llama):
    rows = truetune.load_manifest(**tiny.write_manifest(tmp_path / "t.jsonl", ROWS[:3]))
    batch = truetune.collate(truetune.tokenise(rows, tiny.tokenizer()).accepted, tiny.tokenizer().eos_token_id)
    encoded, model = plain.encode(llama, ROWS[:3]), plain.load(llama)
    assert batch.pop("example_ids") == ["t0", "t1", "t2"]
    assert batch.pop("target_tokens") == sum(len(tokens) - start for tokens, start in encoded)
    longest = max(len(tokens) for tokens, _ in encoded)
    assert batch["attention_mask"].tolist() == [[int(n < len(tokens)) for n in range(longest)] for tokens, _ in encoded]
    assert not batch["attention_mask"].all()
    assert model(**batch).loss.item() == pytest.approx(plain.score(model, encoded)[0].item())


@pytest.mark.parametrize(
    ("rows", "change", "message"),
    [
        (ROWS, {"sha256": "0" * 64}, "isn't the pinned 0+, .* again with sha256=\""),
        (ROWS, {"path": "gone.jsonl"}, "gone.jsonl: can't read"),
        (ROWS, {"path": "s3://id:secret@bucket/a"}, "^path: it must hold no credentials"),
        ([*ROWS[:2], ROWS[0]], {}, 'line 3: id "t0" is already on line 1'),
        ([tiny.row("a", metadata={"derived_split": "train"})], {"split": "val"}, "line 1: metadata.derived_split"),
        ([tiny.row("a", target=tiny.EOS)], {}, 'id "a": the target holds the EOS token'),
    ],
)
def test_a_wrong_manifest_raises_manifest_error(tmp_path, rows, change, message):
    with pytest.raises(truetune.ManifestError, match=message):
        loaded = truetune.load_manifest(**tiny.write_manifest(tmp_path / "t.jsonl", rows) | change)
        truetune.tokenise(loaded, tiny.tokenizer())
