"""Importing preference pairs."""

import os
from pathlib import Path

import pytest

from tests.chat_shapes import TOOLS, assistant, user
from tests.data.importing.files import read
from truetune.job.file import load_job

SYSTEM, GOOD, BAD = {"role": "system", "content": "s"}, [assistant("good")], [assistant("bad")]
EARLIER = [user("a"), assistant("b"), user("q")]
ANSWERS = {"chosen": GOOD, "rejected": BAD}
TEXTS = {"chosen": "good", "rejected": "bad"}


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "q: "} | TEXTS, {"prompt": "q: "} | TEXTS),
        ({"prompt": EARLIER} | ANSWERS, {"prompt": EARLIER} | ANSWERS),
        ({"chosen": EARLIER + GOOD, "rejected": EARLIER + BAD}, {"prompt": EARLIER} | ANSWERS),
        (
            {"prompt": "a\n", "chosen": EARLIER + GOOD, "rejected": EARLIER + BAD, "messages": EARLIER + GOOD},
            {"prompt": EARLIER} | ANSWERS,
        ),
        ({"system": "s", "question": "q"} | TEXTS, {"prompt": [SYSTEM, user("q")]} | ANSWERS),
        (
            {"input": {"messages": EARLIER, "tools": TOOLS}, "preferred_output": GOOD, "non_preferred_output": BAD},
            {"prompt": EARLIER, "tools": TOOLS} | ANSWERS,
        ),
        (
            {"conversations": list(map(sharegpt, EARLIER)), "chosen": sharegpt(*GOOD), "rejected": sharegpt(*BAD)},
            {"prompt": EARLIER} | ANSWERS,
        ),
        ({"messages": EARLIER + GOOD, "rejected_response": "bad"}, {"prompt": EARLIER} | ANSWERS),
        (
            {"instruction": "q", "input": "i", "output": "o"} | TEXTS,
            {"prompt": "### Instruction:\nq\n\n### Input:\ni\n\n### Response:\n"} | TEXTS,
        ),
        (
            {"chosen": "\n\nHuman: q\n\nAssistant: It is good", "rejected": "\n\nHuman: q\n\nAssistant: It is bad"},
            {"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": " It is good", "rejected": " It is bad"},
        ),
    ],
)
def test_the_usual_shapes_need_no_flags(imported, record, expected):
    [row] = imported("a.jsonl", [record])
    assert row == {"schema_version": "truetune-preference-v1", "id": row["id"]} | expected
    assert imported("manifest.jsonl", [row]) == [row]


def test_any_table_and_its_job(run, cli, llama):
    table = "q,yes,no\n" + "".join(f"q{n},good,bad\n" for n in range(9))
    flags = ["--prompt", "{q}\\n", "--chosen", "yes", "--rejected", "no", "--val-output", "val.jsonl"]
    assert run("a.csv", table, *flags, "--job", "job.yaml", "--model", llama).returncode == 0
    job = load_job(Path("job.yaml"))
    assert (job.preference.loss, job.train.learning_rate, job.data.prompt_template) == ("dpo", 5e-5, "{q}\n")
    assert "rejected: q" in cli("check", "job.yaml").stdout


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "q", "chosen": "same", "rejected": "same"}, "are the same"),
        ({"chosen": EARLIER + GOOD, "rejected": EARLIER + GOOD}, "are the same"),
        ({"chosen": [user("x"), *GOOD], "rejected": [user("y"), *BAD]}, "no prompt in common"),
        ({"prompt": "q", "a": "x", "b": "y", "chosen": "a", "rejected": "b"}, "name other columns"),
        ({"task": "q"} | TEXTS, "Name its column with --prompt"),
        ({"task": "q", "chosen": "It is good", "rejected": "It is bad"}, "Name its column with --prompt"),
    ],
)
def test_refusals(run, record, cause):
    assert cause in run("a.jsonl", [record]).refusal()


@pytest.mark.skipif("TRUETUNE_TEST_DATA" not in os.environ, reason="needs TRUETUNE_TEST_DATA")
def test_public_pairs(cli):
    folder = Path(os.environ["TRUETUNE_TEST_DATA"])
    published = folder / "polite-pairs" / "instruction-data-with-preference.json"
    assert (
        "6 rows were left out" in cli("data", "import", published, "--output", "out.jsonl", "--skipped", "bad").stdout
    )
    cli("data", "import", folder / "awkward" / "lf-dpo.json", "--output", "out.jsonl", "--overwrite")
    assert [(len(row["prompt"]), row["chosen"]) for row in read()] == [(3, [assistant("x")])]


@pytest.mark.parametrize(
    ("opening", "end"),
    [
        ("<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n"),
        ("<|system|>\ns</s>\n<|user|>\nq</s>\n<|assistant|>\n", ""),
        ("<s>[INST] <<SYS>>\ns\n<</SYS>>\n\nq [/INST] ", " </s>"),
        (
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\ns<|eot_id|><|start_header_id|>user"
            "<|end_header_id|>\n\nq<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
            "<|eot_id|>",
        ),
    ],
)
def test_templated_rows_become_messages(imported, opening, end):
    answers = {key: text + end for key, text in TEXTS.items()}
    records = [{"prompt": opening} | answers, {key: opening + text for key, text in answers.items()}]
    for record in records:
        [row] = imported("a.jsonl", [record])
        assert (row["prompt"], row["chosen"], row["rejected"]) == ([SYSTEM, user("q")], GOOD, BAD)
    assert imported("a.jsonl", records[:1], "--literal")[0]["prompt"] == opening
    [row] = imported("a.jsonl", [{"prompt": opening, "completion": answers["chosen"]}], "--chat")
    assert row["messages"] == [SYSTEM, user("q"), *GOOD]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("问：几点关门？答：", "六点。", "六月。"),  # noqa: RUF001
        ("问：Python 3 好学吗？答：", "好学。", "难。"),  # noqa: RUF001
        ("空の色は", "青です", "緑です"),
        ("ท้องฟ้าสี", "ฟ้า", "ฟาง"),
    ],
)
def test_an_opening_without_spaces_is_the_prompt(imported, prompt, chosen, rejected):
    [row] = imported("a.jsonl", [{"chosen": prompt + chosen, "rejected": prompt + rejected}])
    assert (row["prompt"], row["chosen"], row["rejected"]) == (prompt, chosen, rejected)
