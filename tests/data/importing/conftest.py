from pathlib import Path

import pytest

from tests.data.importing.files import json_lines, read


@pytest.fixture
def run(cli):
    """Imports one file. Prompts stay as they are typed, so that a test can compare them; see test_joining.py."""

    def run(name, content, *flags):
        content = json_lines(content) if isinstance(content, list) else content
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return cli("data", "import", name, "--output", "out.jsonl", "--separator=", *flags)

    return run


@pytest.fixture
def imported(run):
    def imported(*arguments):
        outcome = run(*arguments, "--overwrite")
        assert outcome.returncode == 0, outcome.stderr
        return read()

    return imported
