"""Adds the files that `truetune init` writes to a wheel. All else is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class WithProject(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            project = Path(self.build_lib, "truetune", "project")
            for folder in ("jobs", "cluster"):
                shutil.copytree(folder, project / folder, ignore=shutil.ignore_patterns("*.py*"), dirs_exist_ok=True)
            shutil.copytree(
                "examples", project / "examples", ignore=shutil.ignore_patterns("__*", "runs"), dirs_exist_ok=True
            )
            for file in ("constraints.txt", ".rayignore"):
                shutil.copy(file, project)


setup(cmdclass={"build_py": WithProject})
