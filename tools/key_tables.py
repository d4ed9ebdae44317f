"""Writes what is made from the job's schema: jobs/job.schema.json, and the table of keys in docs/jobs.md."""

import json
import re
from pathlib import Path

from truetune.job.schema import Job

ROOT = Path(__file__).parents[1]
SCHEMA = Job.model_json_schema()


def rows(section, prefix=""):
    for name, field in section["properties"].items():
        references = [kind["$ref"] for kind in field.get("anyOf", [field]) if "$ref" in kind]
        default = field.get("default")
        if name in section.get("required", ()):
            shown = "required"
        else:
            shown = "" if default is None or references else f"`{json.dumps(default).strip(chr(34))}`"
        others = " or ".join(f"`{choice}`" for choice in field.get("enum", ()) if choice != default)
        meaning = " ".join(field["description"].split())
        yield f"| `{prefix}{name}` | {shown} | {f'Or {others}. ' * bool(others)}{meaning} |\n"
        for reference in references if prefix + name != "data.val" else ():
            yield from rows(SCHEMA["$defs"][reference.rpartition("/")[2]], f"{prefix}{name}.")


def made():
    table = "| key | default | meaning |\n| --- | --- | --- |\n" + "".join(rows(SCHEMA))
    page = ROOT / "docs" / "jobs.md"
    return {
        ROOT / "jobs" / "job.schema.json": json.dumps(SCHEMA, indent=2) + "\n",
        page: re.sub(r"\| key \| default.*\n(\|.*\n)*", lambda _: table, page.read_text()),
    }


if __name__ == "__main__":
    for path, text in made().items():
        path.write_text(text)
