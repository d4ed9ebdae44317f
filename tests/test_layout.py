"""What the package's layout promises, beyond what import-linter can see."""

import subprocess
import sys

PROGRAM = """
import importlib, pkgutil, sys
absent = ["pydantic", "ruamel", "pyarrow", "ray", "mlflow", "tenacity", "ml_dtypes"]
sys.modules.update(dict.fromkeys(absent))  # importing these now fails
for folder in ("kernels", "model", "losses", "distributed", "train"):
    package = importlib.import_module(f"truetune.{folder}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        print(importlib.import_module(module.name).__name__)
"""


def test_the_core_imports_with_torch_transformers_and_peft_alone():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "truetune.train.build" in done.stdout.split()


def test_a_refusal_or_a_finished_run_waits_for_no_large_library():
    program = "import sys, truetune.cli.jobs.reports, truetune.launch.sweep; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "transformers", "ray", "mlflow"} & set(loaded) == set()
