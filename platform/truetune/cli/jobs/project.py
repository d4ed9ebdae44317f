"""`truetune init`: copies the example jobs and cluster files into a folder, for users with no checkout."""

import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from truetune.errors import InputError
from truetune.storage.local import LocalPath
from truetune.storage.outputs import Output, check_places, drafting

PACKAGE = Path(__file__).parents[2]
IN_CHECKOUT = "platform/truetune"
PATTERNS = (
    "jobs/*.yaml",
    "jobs/*.json",
    "jobs/demo/*.jsonl",
    "jobs/demo/*.csv",
    "examples/*.py",
    "examples/*.ipynb",
    "cluster/*",
    "constraints.txt",
    ".rayignore",
)


def project_files() -> dict[str, bytes]:
    """Returns the files' contents by path: from the wheel (setup.py puts them there), or from an editable checkout."""
    root = PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parents[1]
    files = {str(path.relative_to(root)): path.read_bytes() for each in PATTERNS for path in sorted(root.glob(each))}
    here = json.dumps(str(PACKAGE), ensure_ascii=False).encode()
    return {name: content.replace(IN_CHECKOUT.encode(), here) for name, content in files.items()}


def start_project(folder: Path) -> None:
    _write(folder, project_files())
    print(f"Next: {_enter(folder)}truetune train jobs/demo.yaml")


def start_from_config(folder: Path, config: Path, gpus: int, overwrite: bool) -> None:
    from truetune.job.converting.conversion import convert

    converted, schema = convert(config, gpus, _columns_of), "jobs/job.schema.json"
    job, script, *_ = converted.files
    outputs = [Output("--from", LocalPath(folder / name), overwrite) for name in converted.files]
    check_places(outputs, {LocalPath(config): "the config"})
    with drafting(outputs) as drafts:
        for draft, content in zip(drafts, converted.files.values(), strict=True):
            draft.write_bytes(content)
    print(*(output.path for output in outputs), sep="\n")
    _write(folder, {schema: project_files()[schema]})
    print("\n".join(converted.report))
    print(f"Next: {_enter(folder)}sh {shlex.quote(script)} && truetune check {shlex.quote(job)}")


def _columns_of(names: list[str]) -> set[str]:
    """Returns the columns of the data's first row. The set is empty if the data isn't local, or can't be read."""
    from truetune.data.importing.inputs import Sources, source_files
    from truetune.data.importing.readers.formats import read_source_rows
    from truetune.data.importing.source_row import Notes, ReadOptions

    with suppress(InputError, OSError):
        if all(Path(name).exists() and name != "-" for name in names):
            with source_files(Sources(names), ReadOptions(), Notes()) as files:
                first = next(iter(read_source_rows(files[0], ReadOptions(), Notes())), None)
                if first is not None:
                    return set(first.values)
    return set()


def _write(folder: Path, files: dict[str, bytes]) -> None:
    try:
        for name, content in files.items():
            path = folder / name
            if not path.exists():
                LocalPath(path).write_atomically(content)
                print(path)
            elif path.read_bytes() != content:
                print(f"Warning: {path} is kept as it is. Delete it to get this release's.", file=sys.stderr)
    except OSError as error:
        raise InputError(f"{error.filename}: can't be written ({error.strerror}). Name another folder.") from None


def _enter(folder: Path) -> str:
    return "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
