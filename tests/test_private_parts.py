"""The libraries' private names whose change would fail no other test, and only slow a run or change a page."""

import re
from importlib.metadata import distribution

import pytest
import torch

from tests.commands import ROOT
from truetune.launch.cluster.private_ray import DASHBOARD_INTERVALS

RAYS_SWITCHES = {
    name
    for path in (ROOT / "platform" / "truetune" / "launch").rglob("*.py")
    for name in re.findall(r"\bRAY_[A-Z_]+", path.read_text())
}


def source_of(package, pattern):
    return "".join(
        path.read_text(errors="replace") for path in distribution(package).locate_file(package).glob(pattern)
    )


def test_ray_still_reads_every_variable_that_we_set():
    source = source_of("ray", "**/*.py")
    assert len(RAYS_SWITCHES) > 5
    assert {name for name in RAYS_SWITCHES | set(DASHBOARD_INTERVALS) if name not in source} == set()


def test_ray_still_starts_the_scripts_that_the_forker_knows_by_name():
    source = source_of("ray", "_private/*.py")
    for name in ("setup_worker.py", "default_worker.py", "monitor.py", "log_monitor.py"):
        assert re.search(f'["/]{name}"', source)


@pytest.mark.parametrize("name", ["workflowType", "mlflow.experimentKind", "custom_model_development"])
def test_mlflows_pages_still_read(name):
    assert name in source_of("mlflow", "server/js/build/static/js/*.js")


def test_a_compiled_module_still_holds_its_original():
    module = torch.nn.Linear(1, 1)
    assert torch.compile(module)._orig_mod is module
