"""Writes the files that a user names, and never loses what is in them.

A file is replaced only if it already holds the very bytes that would be written, or with --overwrite. Our commands
give the same bytes for the same request, so that lets one be repeated with no record of what it wrote before.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from truetune.errors import InputError, refusing
from truetune.storage.location import Location

BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Output:
    flag: str  # the option that names the file, for messages
    path: Location
    overwrite: bool

    def is_protected(self) -> bool:
        """Returns whether there is content that may not change. An empty file, as mktemp makes, has none."""
        return not self.overwrite and self.path.is_file() and self.path.stat().st_size > 0

    def require_start(self, start: bytes) -> None:
        """Refuses, before any work, a protected file that doesn't begin as the new content will."""
        if self.is_protected():
            with self.path.open("rb") as file:
                if file.read(len(start)) != start:
                    raise refusal(self)

    def would_lose_content(self, draft: Path) -> bool:
        """Returns whether the file is protected, and differs from the local file `draft`."""
        if not self.is_protected():
            return False
        if self.path.stat().st_size != draft.stat().st_size:
            return True
        with self.path.open("rb") as old, draft.open("rb") as new:
            return any(old.read(len(block)) != block for block in iter(lambda: new.read(BLOCK_BYTES), b""))


def refusal(*outputs: Output) -> InputError:
    """Returns the error for files whose content would be lost."""
    faults = [f"{each.flag}: {each.path} is already there, and holds something else." for each in outputs]
    return InputError(f"{' '.join(faults)} Choose another name, or pass --overwrite.")


def check_places(outputs: Sequence[Output], inputs: Mapping[Location, str]) -> None:
    """Refuses an output that is an input, a folder or unwritable. `inputs` has each input's name for messages."""
    taken = {path.resolve(): name for path, name in inputs.items()}
    for output in outputs:
        flag, path = output.flag, output.path
        with _refusing_unwritable(output):
            if path.resolve() in taken:
                raise InputError(f"{flag}: {path} is also {taken[path.resolve()]}. Choose another name.")
            if path.exists() and not path.is_file():
                raise InputError(f"{flag}: {path} is a folder or a device. Name a file.")
            taken[path.resolve()] = flag
        path.resolve().parent.check_writable(flag)


@contextmanager
def drafting(outputs: Sequence[Output]) -> Iterator[list[Path]]:
    """Yields a local draft for each output. If the block ends well they replace the outputs: all, or if refused none.

    A symbolic link stays, and the file that it points to is written.
    """
    with ExitStack() as stack:
        drafts = []
        for output in outputs:
            with _refusing_unwritable(output):
                drafts.append(stack.enter_context(output.path.resolve().new_output()))
                drafts[-1].touch()
        yield drafts
        if lost := [output for output, draft in zip(outputs, drafts, strict=True) if output.would_lose_content(draft)]:
            raise refusal(*lost)


@contextmanager
def streaming(output: Output) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that appends to the output's draft, and raises as soon as a protected file would change."""
    with drafting([output]) as [draft], draft.open("wb") as new, ExitStack() as stack:
        old = stack.enter_context(output.path.open("rb")) if output.is_protected() else None

        def append(content: bytes) -> None:
            if old and old.read(len(content)) != content:
                raise refusal(output)
            new.write(content)

        yield append


@contextmanager
def _refusing_unwritable(output: Output) -> Iterator[None]:
    # Before Python 3.13, a loop of symbolic links is a RuntimeError.
    with refusing(f"{output.flag}: {output.path} can't be written", "Choose another place.", OSError, RuntimeError):
        yield
