"""`truetune data import`."""

import bz2
import csv
import datetime
import gzip
import hashlib
import io
import json
import lzma
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.chat_shapes import CALL, FUNCTION, TOOLS, assistant, user
from tests.data.importing.files import NAMED, PAIRS, RECORDS, delimited, json_lines, pairs, parquet, read, workbook
from truetune import load_manifest
from truetune.data.importing.readers import json_values
from truetune.data.importing.readers import text as text_reader
from truetune.errors import InputError
from truetune.job.file import load_job

SHARED = [HealthCheck.function_scoped_fixture]


SAVED = {
    "windows.csv": ["\ufeff" + delimited().replace("\n", "\r\n")],
    "semicolons.CSV": [delimited(delimiter=";")],
    "quoted.csv": [delimited(quoting=csv.QUOTE_ALL).removesuffix("\n")],
    "gaps.csv": ["\n,\n" + delimited([("", ""), *PAIRS, (), (" ", "")])],
    "margins.csv": [delimited([("", *pair, "") for pair in PAIRS], ("", " Q", "A ", ""))],
    "titled.csv": ["Export of March,\n\n" + delimited(), "--header-line", "3"],
    "excel.txt": [delimited(delimiter="\t").encode("utf-16"), "--encoding", "utf-16", "--format", "tsv"],
    "a.tsv.gz": [gzip.compress(delimited(delimiter="\t").encode())],
    "a.jsonl": ["\ufeff" + json_lines(RECORDS).replace("\n", "\r\n\r\n")],
    "lines.json": [RECORDS],
    "array.json": [json.dumps(RECORDS)],
    "pretty.json.gz": [gzip.compress(json.dumps(RECORDS, indent=2).encode())],
    "objects.json": ["\n".join(json.dumps(record, indent=2) for record in RECORDS)],
    "typed.jsonl": [json_lines(RECORDS[:-1]) + '{"q": 1.50, "a": true, "unused": NaN}'],
    "wrapped.json": [json.dumps({"version": 1, "data": RECORDS}, indent=1)],
    "splits.json": [json.dumps({"test": [{}], "train": RECORDS}), "--split", "train"],
    "columns.json": [json.dumps({key: [record[key] for record in RECORDS] for key in "qa"})],
    **{
        f"{orient}.json": [pd.DataFrame(RECORDS, index=list("edcba")).to_json(orient=orient)]
        for orient in ("columns", "index", "split", "table")
    },
    "a.jsonl.zst": [b"".join(pa.compress(json_lines([each]).encode(), "zstd", asbytes=True) for each in RECORDS)],
    "a.csv.bz2": [bz2.compress(delimited().encode())],
    "a.csv.xz": [lzma.compress(delimited().encode())],
    "a.xlsx": [workbook(rows=[(), ("q", "a", "note"), *PAIRS])],
    "sheets.xlsx": [workbook(x=[[1]], y=[["March"], ("q", "a"), *PAIRS]), "--sheet", "y", "--header-line", "2"],
    "a.feather": [pd.DataFrame(RECORDS).to_feather(_sink := io.BytesIO()) or _sink.getvalue()],
    "a.parquet": [parquet(pa.Table.from_pylist(RECORDS))],
    "a.parquet.gz": [gzip.compress(parquet(pa.Table.from_pylist(RECORDS)))],
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_a_file_gives_the_same_bytes(run, imported, name):
    said = run("clean.csv", delimited(), *NAMED).stdout
    clean = Path("out.jsonl").read_bytes()
    assert f"5 rows, sha256 {(pin := hashlib.sha256(clean).hexdigest())}" in said
    assert "1 duplicate rows were kept" in said
    assert [(row.prompt, row.target) for row in load_manifest("out.jsonl", pin)] == PAIRS
    imported(name, *SAVED[name], *NAMED)
    assert Path("out.jsonl").read_bytes() == clean


CELLS = st.text(
    st.characters(codec="utf-8", exclude_characters="\r\0\ufeff") | st.sampled_from(',;"\n\t{}\\'), min_size=1
)


@settings(suppress_health_check=SHARED, max_examples=30)
@given(st.lists(st.tuples(*[CELLS.filter(str.strip)] * 2), min_size=1, max_size=5), st.integers(1, 40), st.booleans())
def test_any_text_arrives_as_it_was(imported, monkeypatch, rows, read_ahead, indented):
    monkeypatch.setattr(json_values, "READ_AHEAD", read_ahead)
    array = json.dumps([{"q": q, "a": a, "n": [1e5, None]} for q, a in rows], indent=1 if indented else None)
    assert pairs(imported("a.json", array, *NAMED)) == rows
    assert pairs(imported("a.csv", delimited(rows, ("one", "two")), "--prompt", "one", "--target", "two")) == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "Export of March\n" + delimited(), 'line 1: "Export of March" looks like a title'),
        ("a.csv", "sep=;\n" + delimited(delimiter=";"), "pass --header-line 2"),
        ("a.csv", "q,a\n1,2\né,3".encode("cp1252"), "line 3: the bytes aren't UTF-8 text"),
        ("a.csv", delimited().encode("utf-16-le"), "--encoding utf-16"),
        ("a.csv", 'q,a\n"1\n1",2\n3,4,5', "line 4: the row has 3 cells, but the header names 2"),
        ("a.csv", "q,a,note\n1,2\n", "line 2: the row has 2 cells"),
        ("a.csv", 'q,a\n1,2\n"3,4\n5,6\n', "line 3: the row can't be read"),
        ("a.tsv", 'q\ta\n"Hi," he said\t2\n', "--no-quoting"),
        ("a.csv", "q,a\n1,2\nq,a\n", "line 3: the row repeats the header"),
        ("a.csv", "q,a\n1,2\n3, \n", 'line 3: "a" is empty'),
        ("a.csv", "q,a,a\n1,2,3\n", 'several columns are named "a"'),
        ("a.csv", "q,a;b\n1,2;3\n", "Say which with --delimiter"),
        ("a.csv", "qq,answer\n1,2\n", 'there is no "q". Did you mean "qq"? The columns are "qq", "answer"'),
        ("a.csv", "q,a\none,two\0\n", "line 2: holds a NUL"),
        ("a.csv", "q,a\n", "holds no rows"),
        ("a.csv", "q,a,Split\n1,2,train\n3,4,test\n", 'line 3: metadata.source_split is "test", which is held-out'),
        ("a.jsonl", [RECORDS[0], {"q": "1"}], 'line 2: there is no "a"'),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), 'Pass --split with one of "train", "test"'),
        ("a.jsonl.zst", pa.compress(json_lines(RECORDS).encode(), "zstd", asbytes=True)[:-9], "whole Zstandard file"),
        ("a.tsv", 'q\ta\n1\t"He said\n2\tso\n3\t5"\n', "line 2: a quote opens a cell that takes in the next 2 lines"),
        ("a.tsv", 'q\ta\n1\t2\n3\t"Hi"\n', 'line 3: the quotes around "Hi" may be a part of it'),
        ("a.txt", "Export\nq\ta\n1\t2\n3\t4\n", "Pass --format tsv"),
        ("a.txt", "q;a\n1;2\n", "Pass --format csv"),
        ("a.txt", json.dumps(RECORDS, indent=1), "Pass --format json"),
        ("a.xlsx", workbook(one=[["q", "a"]], two=[["q"]]), 'Pass --sheet with one of "one", "two"'),
        ("a.xlsx", workbook(one=[["March"], ["q", "a"], [1, 2]]), "pass --header-line 2"),
        ("a.xlsx", workbook(one=[["q", "a"], [1, "#N/A"]]), "row 2: cell B2 holds the error #N/A"),
        ("a.ods", "PK", "Save it as .xlsx"),
        ("a.jsonl", '{"q": "1", "a": "2", "a": "3"}', 'line 1: the key "a" is repeated'),
        ("a.jsonl", '{"q": "\\ud83d", "a": "2"}', "line 1: \\ud83d is a lone surrogate"),
        ("a.jsonl", '{"q": ' + "[" * 100_000 + "}", "nested over 64 deep"),
        ("a.jsonl", '{"q": "' + "x" * 2**24 + '"}', "line 1: the row is over 16 MiB"),
        ("a.json", '[\n{"q": "1", "a": "2"},\n7]', "line 3, item 2: the row is a number"),
        ("a.json", '[{"q": "1", "a": "2"},\n{"q": \'3\'}]', "line 2: invalid JSON"),
        ("a.json", json.dumps(RECORDS)[:-1], "Check that the file is whole"),
        ("a.json", json.dumps(RECORDS) * 2, "more after the array's end"),
        ("a.csv.gz", gzip.compress(delimited().encode())[:-9], "isn't a whole gzip file"),
        ("a.parquet", "q,a\n1,2\n", "can't be read as Parquet"),
        ("a.xlsx", "PK", "can't be read as a workbook"),
        ("a", "q,a\n1,2\n", "Pass --format"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_names_its_place_and_cause_and_nothing_is_written(run, name, content, cause):
    assert cause in run(name, content, *NAMED).refusal()
    assert list(Path().iterdir()) == [Path(name)]


def test_a_space_after_each_comma_is_no_part_of_a_cell(imported):
    assert pairs(imported("a.csv", 'q, a\n1, "2, 3"\n', *NAMED)) == [("1", "2, 3")]


def test_a_template_is_only_text_and_fields(run, imported):
    record = {"q": "{a} {0.__class__} \\n", "a.b": 5, "n": {"x": ["y", "z"]}, "none": None}
    [row] = imported("a.jsonl", [record], "--prompt", "{{{q}}}\\n{ none }{N.x[1]}", "--target", "a.b")
    assert pairs([row]) == [("{{a} {0.__class__} \\n}\nz", "5")]
    for template, cause in [("{q.__class__}", "there is no"), ("{q!r}", "there is no"), ("{q", "lone brace")]:
        assert cause in run("a.jsonl", [record], "--prompt", template, "--target", "q").refusal()


def test_a_field_inside_an_array_makes_a_row_of_each_item(run, imported):
    task = {"ask": "Add", "cases": [{"in": "1", "out": "2"}, {"in": "3", "out": "4"}], "more": [{"x": "5"}]}
    rows = imported(
        "a.json", json.dumps({"data": [task]}), "--prompt", "{data.ask} {data.cases.in}", "--target", "data.cases.out"
    )
    assert pairs(rows) == [("Add 1", "2"), ("Add 3", "4")]
    assert "can't be paired" in run("a.jsonl", [task], "--prompt", "cases.in", "--target", "more.x").refusal()


def test_parquets_typed_cells_read_as_they_were_meant(imported):
    table = pa.table({"q": [datetime.date(2024, 3, 1)], "a": pa.array([0.1], pa.float32())})
    assert pairs(imported("a.parquet", parquet(table), *NAMED)) == [("2024-03-01", "0.1")]


OPENAI = {"messages": [user("go"), {"role": "assistant", "tool_calls": [CALL]}], "tools": TOOLS}
OTHER_TOOLS = [{"type": "function", "function": {"name": "land", "parameters": {"required": ["x"]}}}]
SHAREGPT = [("human", "go"), ("function_call", json.dumps(FUNCTION)), ("observation", "up"), ("gpt", "done")]


@pytest.mark.parametrize(
    ("record", "kind", "expected"),
    [
        (
            {"instruction": "Add {x}", "input": "1", "output": "{{2}}"},
            "Alpaca",
            {"prompt": "### Instruction:\nAdd {x}\n\n### Input:\n1\n\n### Response:\n", "target": "{{2}}"},
        ),
        (
            {"instruction": "c", "input": "", "output": "d", "system": "s", "history": [["a", "b"]]},
            "Alpaca",
            {"messages": [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("c"), assistant("d")]},
        ),
        ({"Prompt": "a", "Completion": " b"}, "prompt/completion", {"prompt": "a", "target": " b"}),
        (
            {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
            "prompt/completion messages",
            {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")]},
        ),
        (OPENAI, "OpenAI chat", OPENAI),
        (
            {"messages": [user([{"type": "text", "text": "go"}]), assistant(function_call=CALL["function"])]},
            "OpenAI chat",
            {
                "messages": [
                    user("go"),
                    {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL["function"]}]},
                ]
            },
        ),
        (
            {
                "id": 7,
                "conversations": [{"from": f, "value": v} for f, v in SHAREGPT],
                "tools": json.dumps([TOOLS[0]["function"]]),
            },
            "ShareGPT",
            {
                "messages": [
                    user("go"),
                    {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]},
                    {"role": "tool", "content": "up"},
                    assistant("done"),
                ],
                "tools": TOOLS,
                "metadata": {"source_id": "7"},
            },
        ),
        ({"text": "a"}, "plain text", {"text": "a"}),
    ],
)
def test_known_kinds_of_file_need_no_flags(run, record, kind, expected):
    assert f" as {kind}.\n" in run("a.jsonl", [record]).stdout
    [row] = read()
    assert row == {"schema_version": row["schema_version"], "id": row["id"], **expected}


def test_what_is_not_used_or_not_known_is_listed(run):
    assert 'The columns are "text", "label.name"' in run("a.jsonl", [{"text": "a", "label": {"name": "b"}}]).refusal()
    said = run("a.jsonl", [{"messages": [user("a") | {"mood": "x"}, assistant("b")], "score": 1}]).stdout
    assert 'Not used: "messages.mood", "score".' in said
    assert (
        '--ignore "audio_url"' in run("a.jsonl", [{"messages": [user([{"audio_url": "x"}]), assistant("b")]}]).refusal()
    )


def test_a_bare_call_keeps_its_arguments(run, imported):
    [row] = imported(
        "a.jsonl", [{"messages": [assistant(tool_calls=[{"name": "fly", "args": {"height": 3}, "id": "c"}])]}]
    )
    assert row["messages"][0]["tool_calls"] == [{"id": "c", "type": "function", "function": FUNCTION}]
    odd = {"function": {"name": "fly", "input": {"height": 3}}}
    assert 'unknown field "input"' in run("a.jsonl", [{"messages": [assistant(tool_calls=[odd])]}]).refusal()


def test_a_bad_item_of_an_array_takes_no_other_with_it(imported):
    flags = ["--prompt", "data.q", "--target", "data.a", "--skipped", "bad.jsonl"]
    assert pairs(imported("a.jsonl", [{"data": [{"q": "1", "a": ""}, RECORDS[0]]}], *flags)) == PAIRS[:1]
    assert [line["place"] for line in read("bad.jsonl")] == ["line 1, entry 1"]


def test_parquet_gives_no_tool_the_parameters_of_another(imported):
    records = [OPENAI, OPENAI | {"tools": OTHER_TOOLS}]
    assert imported("a.parquet", parquet(pa.Table.from_pylist(records))) == imported("a.jsonl", records)


def test_a_text_file_is_one_row_or_paragraphs_or_lines(imported, monkeypatch):
    def texts(*flags):
        return [row["text"] for row in imported("a.txt", "one\r\ntwo\r\n\r\n three\r\n", *flags)]

    assert texts() == ["one\ntwo\n\n three\n"]
    assert texts("--documents", "paragraph") == ["one\ntwo", " three"]
    assert texts("--documents", "line") == ["one", "two", " three"]
    monkeypatch.setattr(text_reader, "LONGEST_DOCUMENT", 10)
    assert texts() == ["one\ntwo\n\n", " three\n"]


def test_ids_stay_when_rows_are_added_and_duplicates_go_only_on_request(imported):
    ids = [row["id"] for row in imported("a.jsonl", RECORDS, *NAMED)]
    assert len(set(ids)) == 5
    assert [row["id"] for row in imported("b.jsonl", [{"q": "new", "a": "row"}, *RECORDS], *NAMED)][1:] == ids
    kept = imported("a.jsonl", RECORDS, *NAMED, "--drop-duplicates", "--id-prefix", "a/")
    assert [row["id"] for row in kept] == [f"a/{name}" for name in ids[:3] + ids[4:]]


def test_on_request_bad_rows_go_into_a_report(run):
    outcome = run("a.jsonl", '{"q": "1", "a": "2"}\n{"q":\n\n{"q": "3", "a": ""}\n', *NAMED, "--skipped", "bad.jsonl")
    assert "2 rows were left out" in outcome.stdout
    assert pairs(read()) == [("1", "2")]
    assert [line["place"] for line in read("bad.jsonl")] == ["line 2", "line 4"]


@settings(suppress_health_check=SHARED, max_examples=25)
@given(
    st.lists(st.integers(0, 12), min_size=2, max_size=60).filter(lambda keys: len(set(keys)) > 1), st.floats(0.01, 0.99)
)
def test_a_split_keeps_every_row_and_shares_no_prompt(imported, keys, fraction):
    rows = [(f"{'Qq'[n % 2]} {key}", str(n)) for n, key in enumerate(keys)]
    train = imported("a.csv", delimited(rows), *NAMED, "--val-output", "val.jsonl", "--val-fraction", fraction)
    train, val = pairs(train), pairs(read("val.jsonl"))
    assert train and val
    assert sorted(train + val) == sorted(rows)
    assert not {prompt.lower() for prompt, _ in train} & {prompt.lower() for prompt, _ in val}
    assert abs(len(val) - fraction * len(rows)) <= max(map(keys.count, keys))


def test_no_file_of_the_users_is_lost(run, cli):
    Path("out.jsonl").write_text('{"schema_version": 2}')
    assert "holds something else" in run("a.jsonl", RECORDS, *NAMED).refusal()
    assert "is also the input" in cli("data", "import", "a.jsonl", "--output", "./a.jsonl", "--overwrite").refusal()
    assert run("a.jsonl", RECORDS, *NAMED, "--overwrite").returncode == 0
    assert "is empty" in run("a.jsonl", [RECORDS[0], {"q": "1", "a": ""}], *NAMED).refusal()
    assert pairs(read()) == PAIRS


@pytest.mark.parametrize("edited", ["out.jsonl", "val.jsonl", "test.jsonl", "bad.jsonl"])
def test_an_import_can_be_repeated_until_an_output_is_edited(run, edited):
    records = [{"q": f"q{n}: ", "a": "a" * n} for n in range(10)]
    flags = *NAMED, "--val-output=val.jsonl", "--test-output=test.jsonl", "--skipped=bad.jsonl"
    assert [run("a.jsonl", records, *flags).returncode for _ in range(2)] == [0, 0]
    Path(edited).write_bytes(Path(edited).read_bytes() * 2)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert f"{edited} is already there" in run("a.jsonl", records, *flags).refusal()
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert run("a.jsonl", records, *flags, "--overwrite").returncode == 0
    assert Path(edited).read_bytes() * 2 == before[Path(edited)]


def test_standard_input_is_not_replaced_by_its_own_import(cli, monkeypatch):
    tiny.write_manifest(Path("a.jsonl"), tiny.rows(10))
    with Path("a.jsonl").open() as redirected:
        monkeypatch.setattr("sys.stdin", redirected)
        assert (
            "is also the input" in cli("data", "import", "-", "--output=a.jsonl", "--limit=1", "--overwrite").refusal()
        )
    assert len(read("a.jsonl")) == 10


def test_the_job_that_it_writes_passes_check(run, cli, llama):
    records = [
        {"messages": [user(f"go {n} " + "x" * 1100 * (n == 3)), OPENAI["messages"][1]], "tools": TOOLS}
        for n in range(9)
    ]
    flags = ["--val-output", "my data/val: 1.jsonl", "--job", "job.yaml", "--model", llama]
    assert "sets model.chat_template to plain" in run("a.jsonl", records, *flags).stderr
    checked = cli("check", "job.yaml")
    assert (checked.returncode, checked.stderr) == (0, "")
    assert f"max {load_job(Path('job.yaml')).data.max_seq_len}\n" in checked.stdout
    before = read()
    assert "job.yaml is already there" in run("a.jsonl", records[1:], *flags).refusal()
    assert read() == before


def test_a_manifest_can_be_split_and_keeps_its_ids(imported):
    train = imported("a.jsonl", tiny.rows(10), "--val-output", "val.jsonl")
    assert sorted(row["id"] for row in train + read("val.jsonl")) == [f"t{n}" for n in range(10)]


@pytest.mark.skipif("TRUETUNE_TEST_DATA" not in os.environ, reason="needs TRUETUNE_TEST_DATA")
@pytest.mark.parametrize(
    ("name", "rows", "fields"),
    [
        ("gsm8k/train.jsonl", 7473, ("{question}\\n", "answer")),
        ("gsm8k/test.jsonl", 1319, ("question", "answer")),
        ("e2e-nlg/devset.csv", 4672, ("mr", "ref")),
        ("e2e-nlg/testset_w_refs.csv", 4693, ("mr", "ref")),
        ("self-instruct/seed_tasks.jsonl", 175, ("{instruction}\\n{instances.input}", "instances.output")),
        ("alpaca/identity.json", 91, None),
        ("sharegpt/dummy_conversation.json", 500, None),
        ("openai-chat/drone_training.jsonl", 103, None),
        ("openai-chat/toy_chat_fine_tuning.jsonl", 5, None),
        ("tinyshakespeare/input.txt", 1, None),
    ],
)
def test_public_data_imports_whole(cli, name, rows, fields):
    flags = ("--prompt", fields[0], "--target", fields[1]) if fields else ()
    outcome = cli("data", "import", Path(os.environ["TRUETUNE_TEST_DATA"], name), "--output", "out.jsonl", *flags)
    assert len(read()) == rows
    assert ("held-out" in outcome.stderr) == ("/test" in name)
    if "/test" not in name:
        assert len(load_manifest("out.jsonl", outcome.stdout.split()[-1])) == rows


def test_a_manifests_columns_may_not_repeat(cli):
    Path("a.csv").write_text("schema_version,prompt,prompt,target\nbarun-sft-example-v1,a,b,c\n")
    assert "line 2: several columns are named" in cli("data", "import", "a.csv", "--output", "a.jsonl").refusal()


def test_quotes_are_read_either_way_on_request_and_a_csv_file_only_warns(run, imported):
    text = 'q\ta\n1\t"He said\n2\t5"\n'
    assert pairs(imported("a.tsv", text, *NAMED, "--no-quoting")) == [("1", '"He said'), ("2", '5"')]
    assert pairs(imported("a.tsv", text, *NAMED, "--quoting")) == [("1", "He said\n2\t5")]
    assert "--no-quoting" in run("a.csv", text.replace("\t", ","), *NAMED, "--overwrite").stderr
    assert pairs(read()) == [("1", "He said\n2,5")]


@pytest.mark.parametrize(
    "text", ["Well, then.\nNo, sir.\n", "def f():\n\treturn 1\n\tpass\n", "| a | b |\n| - | - |\n", "[1] A note.\n"]
)
def test_prose_and_code_are_no_table(imported, text):
    assert [row["text"] for row in imported("a.txt", text)] == [text]


def test_a_workbooks_typed_cells_read_as_excel_shows_them(imported):
    rows = [("q", "a"), (datetime.datetime(2024, 3, 1), 0.1 + 0.2), (True, 7.0)]
    assert pairs(imported("a.xlsx", workbook(one=rows), *NAMED)) == [("2024-03-01", "0.3"), ("TRUE", "7")]


def test_an_object_is_trained_on_as_its_json(run, imported):
    outcome = run("a.jsonl", '{"q": "1", "a": {"z": 1.50, "b": [null, "é\\"", true]}}', *NAMED)
    assert pairs(read()) == [("1", '{"z": 1.50, "b": [null, "é\\"", true]}')]
    assert '"a" is an object, so it is trained on as JSON' in outcome.stderr
    padded = parquet(pa.Table.from_pylist([{"q": "1", "a": {"x": 1}}, {"q": "2", "a": {"y": 2}}]))
    assert "Pass --nulls drop" in run("a.parquet", padded, *NAMED).refusal()
    assert pairs(imported("a.parquet", padded, *NAMED, "--nulls", "drop")) == [("1", '{"x": 1}'), ("2", '{"y": 2}')]


def test_a_wrapper_may_be_larger_than_a_row(imported, monkeypatch):
    for module in (json_values, text_reader):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 80)
    assert pairs(imported("a.json", json.dumps({"rows": RECORDS}), *NAMED)) == PAIRS


def test_a_system_prompt_is_text_or_a_column(run, imported):
    def systems(flag):
        return imported("a.jsonl", [{"q": "1", "a": "2", "role": "Tutor"}], *NAMED, "--system", flag)[0]["messages"]

    assert systems('Say {"a": 1}') == [{"role": "system", "content": 'Say {"a": 1}'}, user("1"), assistant("2")]
    assert systems("{role}")[0]["content"] == systems("role")[0]["content"] == "Tutor"
    assert 'Did you mean "q"' in run("a.jsonl", RECORDS, *NAMED, "--system", "{qq}").refusal()
    own = [{"role": "system", "content": "Own"}, user("1"), assistant("2")]
    assert "of their own" in run("a.jsonl", [{"messages": own}], "--system", "Other", "--overwrite").stderr
    assert read()[0]["messages"] == own


def test_a_limit_and_a_test_split(imported):
    rows, flags = [(f"q{n % 50}", str(n)) for n in range(120)], [*NAMED, "--limit", 100, "--val-output", "val.jsonl"]
    imported("a.csv", delimited(rows), *flags)
    val = read("val.jsonl")
    train = imported("a.csv", delimited(rows), *flags, "--test-output", "test.jsonl", "--test-fraction", 0.2)
    splits = [train, read("val.jsonl"), read("test.jsonl")]
    assert splits[1] == val and list(map(len, splits)) == [70, 10, 20]
    assert sorted(pair for split in splits for pair in pairs(split)) == sorted(rows[:100])
    assert sum(len({row["prompt"] for row in split}) for split in splits) == 50
    with pytest.raises(InputError, match="held-out"):
        load_manifest("test.jsonl", hashlib.sha256(Path("test.jsonl").read_bytes()).hexdigest())


def test_a_split_column_chooses_rows_and_test_rows_stay_marked(imported):
    text = "q,a,split\n1,2,train\n3,4,Test\n"
    assert pairs(imported("a.csv", text, *NAMED, "--split", "train")) == [("1", "2")]
    [row] = imported("a.csv", text, *NAMED, "--split", "test")
    assert (row["prompt"], row["metadata"]) == ("3", {"source_split": "test"})
