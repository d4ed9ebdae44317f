import json
import re

import jsonschema
import pytest
from ruamel.yaml import YAML

from tests.commands import ROOT
from tools import key_tables
from truetune.errors import InputError
from truetune.job.file import load_job

LEAST = {"name": "a", "model": {"name": "b"}, "data": {"train": "c.jsonl"}}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_schema_file_and_the_table_of_keys_are_current(cli):
    for path, text in key_tables.made().items():
        assert path.read_text() == text, "Run `make generated`."
    assert cli("schema").stdout == (ROOT / "jobs" / "job.schema.json").read_text()


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_an_editor_accepts_every_job(path):
    assert path.read_text().startswith("# yaml-language-server: $schema=job.schema.json\n")
    jsonschema.validate(YAML(typ="safe").load(path), key_tables.SCHEMA)


@pytest.mark.parametrize(
    ("change", "valid"),
    [
        ({}, True),
        ({"data": {"train": ["a", {"path": "b", "sha256": "0"}], "val": None}}, True),
        ({"lora": {"target_modules": ["q_proj"]}, "cluster": {"workers": [2, 8]}}, True),
        ({"lora": None, "train": None}, True),
        ({"train": {"epoch": 2}}, False),
        ({"train": {"epochs": 0}}, False),
        ({"train": {"precision": "fp8"}}, False),
        ({"data": {"train": None}}, False),
        ({"data": {"train": "a", "max_seq_len": 2}}, False),
        ({"distill": {"alpha": 0.5}}, False),
    ],
    ids=str,
)
def test_an_editor_and_the_command_agree(tmp_path, change, valid):
    (path := tmp_path / "job.yaml").write_text(json.dumps(LEAST | change))
    assert jsonschema.Draft202012Validator(key_tables.SCHEMA).is_valid(LEAST | change) == valid
    if valid:
        load_job(path)
    else:
        with pytest.raises(InputError):
            load_job(path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
