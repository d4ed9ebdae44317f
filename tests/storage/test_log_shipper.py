"""A worker's log in an object store."""

from tests.commands import wait_for
from truetune.runs.event_log import EventLog
from truetune.runs.folder import RunFolder
from truetune.signals.log_files import LogReader
from truetune.storage import log_shipper


def test_a_log_is_stored_while_it_is_open_and_is_read_once_in_order_across_parts(remote, monkeypatch):
    monkeypatch.setattr(log_shipper, "PART_BYTES", 250)
    folder, reader, seen = RunFolder(remote), LogReader(), []
    log = EventLog(folder.attempt_logs(1), "worker-0")

    def read():
        seen.extend(event.data["step"] for event in reader.new_events(folder.log_files(), final=False))
        return seen

    log.write("trainer", "training_step", step=0)
    wait_for(read, "the log, unasked")
    for step in range(1, 40):
        log.write("trainer", "training_step", step=step)
        log.flush_to_disk()
        assert read() == list(range(step + 1))
    log.close()
    assert len(folder.log_files()) > 10
    assert [event.data["step"] for event in LogReader().new_events(folder.log_files())] == seen
