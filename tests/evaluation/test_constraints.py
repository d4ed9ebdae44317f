"""Answers that are held to labels or to a JSON schema."""

import json
from pathlib import Path

import jsonschema

from tests import tiny

SCHEMA = {"type": "object", "additionalProperties": False, "required": ["animal", "legs"]}
SCHEMA["properties"] = {"animal": {"enum": ["cat", "dog"]}, "legs": {"type": "integer", "minimum": 0, "maximum": 9}}


def answers(cli, llama, *flags):
    tiny.write_manifest(Path("rows.jsonl"), tiny.rows(12))
    outcome = cli("eval", llama, "--data=rows.jsonl", "--output=out.jsonl", "--overwrite", *flags)
    assert outcome.returncode == 0, outcome.stderr
    return [json.loads(line)["answer"].strip() for line in Path("out.jsonl").read_text().splitlines()]


def test_a_random_model_gives_only_labels(cli, llama):
    labels = {"red cat", "red", 'say "é"'}
    assert not labels & set(answers(cli, llama))
    assert set(answers(cli, llama, "--labels", ",".join(labels))) <= labels
    tiny.write_manifest(Path("labels.jsonl"), [tiny.row(label, target=f" {label}") for label in labels])
    said = {
        cli("generate", llama, "a", "--labels=labels.jsonl", "--temperature=50", f"--seed={n}").stdout.strip()
        for n in range(8)
    }
    assert len(said) > 1 and said <= labels


def test_a_random_model_gives_only_what_the_schema_allows(cli, llama):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    for answer in answers(cli, llama, "--json-schema=schema.json", "--max-new-tokens=250"):
        jsonschema.validate(json.loads(answer), SCHEMA)
    Path("schema.json").write_text('{"$ref": "elsewhere.json"}')
    assert "can't be held to it" in cli("generate", llama, "a", "--json-schema=schema.json").refusal()
    assert "from 2 to" in cli("generate", llama, "a", "--labels=yes").refusal()
