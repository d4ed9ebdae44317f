"""`truetune init`, from a checkout and from a wheel."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import yaml

from tests.commands import ROOT, truetune
from truetune.data.manifest import open_manifests
from truetune.job.file import load_job
from truetune.storage.location import files_in


def build(kind, folder):
    script = f"import setuptools.build_meta as backend; backend.build_{kind}('out')"
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, capture_output=True)
    return next((folder / "out").iterdir())


def test_a_wheel_made_from_the_sdist_holds_the_package_and_writes_a_project(tmp_path, monkeypatch):
    shutil.copytree(
        ROOT, "checkout", ignore=shutil.ignore_patterns(".venv", ".git", "*cache*__", "*.egg-info", "tests")
    )
    with tarfile.open(build("sdist", tmp_path / "checkout")) as sdist:
        sdist.extractall("source")
    zipfile.ZipFile(build("wheel", next(Path("source").iterdir()))).extractall(site := tmp_path / 'a "site"')
    assert set(files_in(site / "truetune")) > set(files_in(tmp_path / "checkout/platform/truetune"))

    truetune("init", "my project", env={"PYTHONPATH": str(site)})
    monkeypatch.chdir("my project")
    assert yaml.safe_load(Path("cluster/runtime-env.yaml").read_text())["py_modules"] == [str(site / "truetune")]
    assert set(files_in(Path("cluster"))) == set(files_in(ROOT / "cluster"))
    assert all(Path(name).exists() for name in ("constraints.txt", ".rayignore", "jobs/job.schema.json"))
    for path in map(Path, ("jobs/demo.yaml", "jobs/text.yaml")):
        assert open_manifests(data := load_job(path).data, path)["train"].sha256 == data.train.sha256


def test_it_keeps_a_file_that_was_edited(cli):
    assert "jobs/demo.yaml\n" in cli("init").stdout
    Path("jobs/demo.yaml").write_text("mine")
    Path("constraints.txt").unlink()
    again = cli("init")
    assert again.stdout.splitlines()[:-1] == ["constraints.txt"]
    assert again.stderr == "Warning: jobs/demo.yaml is kept as it is. Delete it to get this release's.\n"
    assert Path("jobs/demo.yaml").read_text() == "mine"


def test_a_file_in_the_way_is_named(cli):
    Path("taken").touch()
    assert "taken/jobs: can't be written (Not a directory)" in cli("init", "taken").refusal()
