"""What a killed writer of a user's file leaves behind."""

from pathlib import Path

from truetune.storage.location import locate
from truetune.storage.outputs import Output, drafting


def test_the_next_writer_deletes_a_dead_ones_draft_and_spares_a_live_ones():
    output, dead = Output("--gguf", locate("a[1].gguf"), True), Path(f".a[1].gguf.{'0' * 32}.partial")
    dead.write_text("half")
    with drafting([output]) as [live], drafting([output]):
        assert live.exists() and not dead.exists()
    assert [path.name for path in Path().iterdir()] == ["a[1].gguf"]
