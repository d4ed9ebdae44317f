"""The rule for replacing a file that a user names."""

from pathlib import Path

import pytest

from truetune.errors import InputError
from truetune.storage.location import locate
from truetune.storage.outputs import BLOCK_BYTES, Output, check_places, drafting, streaming


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    return request.getfixturevalue("remote") if request.param == "remote" else locate(tmp_path / "out")


def write(folder, overwrite=False, **contents):
    with drafting([Output(f"--{name}", folder / name, overwrite) for name in contents]) as drafts:
        for draft, content in zip(drafts, contents.values(), strict=True):
            draft.write_bytes(content)


def held(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*")}


def test_one_other_byte_keeps_every_output_as_it_is(folder):
    long = bytes(BLOCK_BYTES)
    for _ in range(2):
        write(folder, b=long + b"1")
    for other in (long + b"2", long, long + b"11"):
        with pytest.raises(InputError, match=r"^--b: \S+/b is already there.*--overwrite"):
            write(folder, a=b"new", b=other, c=b"new")
        assert held(folder) == {"b": long + b"1"}
    write(folder, overwrite=True, b=b"2")
    assert held(folder) == {"b": b"2"}


def test_slow_content_is_refused_at_its_first_difference(folder):
    write(folder, a=b"one two three")
    written = []
    with pytest.raises(InputError, match="already there"), streaming(Output("--a", folder / "a", False)) as append:
        for word in (b"one ", b"2 ", b"three"):
            append(word)
            written.append(word)
    assert (written, held(folder)) == ([b"one "], {"a": b"one two three"})


def test_a_file_that_appears_meanwhile_is_kept():
    with pytest.raises(InputError, match="already there"), streaming(Output("--a", locate("a"), False)):
        Path("a").write_text("mine")
    assert Path("a").read_text() == "mine"


def test_a_link_stands_for_its_file():
    Path("link").symlink_to("real")
    Path("real").touch()  # empty, so it has nothing to lose
    write(locate("."), link=b"1")
    with pytest.raises(InputError, match="link is already there"):
        write(locate("."), link=b"2")
    assert (Path("link").is_symlink(), Path("real").read_bytes()) == (True, b"1")
    with pytest.raises(InputError, match="link is also --data"):
        check_places([Output("--output", locate("link"), True)], {locate("real"): "--data"})
    Path("loop").symlink_to("loop")
    with pytest.raises(InputError, match="loop can't be written"):
        write(locate("."), loop=b"1")
