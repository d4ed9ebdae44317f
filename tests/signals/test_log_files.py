import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truetune.runs.event_log import EventLog
from truetune.signals.interpreter import interpret_line
from truetune.signals.log_files import LogReader


def test_a_growing_log_gives_each_whole_line_once(tmp_path):
    log, reader, files = EventLog(tmp_path, "worker-0"), LogReader(), [tmp_path / "worker-0.jsonl"]
    log.write("trainer", "training_step", step=1, loss=2.5, note="a\u2028b")
    line = files[0].read_bytes().replace(b"2.5", b"1.5")
    with files[0].open("ab", buffering=0) as file:
        file.write(line[:30])
        assert [event.metrics for event in reader.new_events(files, final=False)] == [{"loss": 2.5}]
        file.write(line[30:])
        assert [event.metrics for event in reader.new_events(files, final=False)] == [{"loss": 1.5}]
    assert not list(reader.new_events(files))


@pytest.mark.parametrize(
    ("line", "event_type"),
    [
        ("a.py:3: UserWarning: slow", "warning"),
        ("RuntimeError: no", "error"),
        ("terror of the loss=3 step=1", "state_change"),
        ('{"timestamp": 1, "component": "trainer", "event_type": "training_step", "data": {"st', "state_change"),
        ('{"timestamp": 1e999, "component": "a", "event_type": "training_step", "data": {}}', "state_change"),
    ],
)
def test_other_output_is_kept_as_text_and_is_no_metric(line, event_type):
    event = interpret_line(line, 7.0)
    assert (event.timestamp, event.event_type, event.data, event.metrics) == (7, event_type, {"raw_message": line}, {})


@given(st.text() | st.text().map('{"timestamp": 1, "component": "", "event_type": "", "data": {"a": %s}}'.__mod__))
def test_any_line_gives_an_event_that_is_json(line):
    assert json.loads(interpret_line(line, 0).to_json()).keys() == {"timestamp", "component", "event_type", "data"}
