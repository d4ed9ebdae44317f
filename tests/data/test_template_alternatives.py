"""Templates of `data import` with alternatives, parted by {|}."""

import json
from pathlib import Path


def test_a_row_gets_the_first_alternative_whose_fields_it_has_filled(cli):
    rows = [{"a": "x", "b": "y"}, {"a": "x", "b": ""}, {"a": "x"}, {"a": None, "b": "y"}]
    Path("in.jsonl").write_text("".join(json.dumps(row | {"r": " z"}) + "\n" for row in rows))
    prompt = "--prompt={a}\\n{b}{|}{{|}}{b}{|}{a}"
    assert cli("data", "import", "in.jsonl", prompt, "--target=r", "--output=out.jsonl").returncode == 0
    prompts = [json.loads(line)["prompt"] for line in Path("out.jsonl").read_text().splitlines()]
    assert prompts == ["x\ny", "x", "x", "{|}y"]
