"""Control codes in a user's text never reach the terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

CODES = "\x1b]0;title\x07\x1b[31m\x9b\r\u202e"
ESCAPED = r"\x1b]0;title\x07\x1b[31m\u009b\x0d\u202e"
BESIDE_THE_BAR = f"""
import sys
from truetune.cli.progress import RunDisplay
from truetune.cli.terminal import guard_output
from truetune.signals.event import Event

guard_output()
with RunDisplay() as screen:
    for step in (1, 2):
        screen.show(Event(0, "", "training_step", dict(step=step, loss=1, time_ms=1, tokens_per_sec=1)))
    screen.show(Event(0, "", "warning", dict(message={CODES!r})))
    print({CODES!r})
raise ValueError({CODES!r})
"""


def test_a_files_name_is_escaped_on_both_streams(cli):
    assert f"{ESCAPED}.yaml: can't read" in cli("check", f"{CODES}.yaml").refusal()
    assert f"{ESCAPED}/jobs/demo.yaml\n" in cli("init", CODES).stdout
    assert CODES[:4] not in cli("schema", CODES).stderr


def test_json_stays_valid(cli):
    Path("a.log").write_text(json.dumps({"step": 1, "loss": 2, "note": "\x7f\x9b"}))
    printed = cli("logs", "a.log", "--json").stdout
    assert "\x7f" not in printed and json.loads(printed)["data"]["note"] == "\x7f\x9b"


def test_on_a_terminal_only_the_bar_sends_codes():
    ours, theirs = pty.openpty()
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "200"}, b""
    with subprocess.Popen([sys.executable, "-c", BESIDE_THE_BAR], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # which is how a terminal ends
            while chunk := terminal.read(4096):
                shown += chunk
    text = shown.decode()
    assert "2/1" in text and "\x1b[2K" in text  # the bar, and its redrawing
    assert text.count(ESCAPED) == 3 and "\x07" not in text
