import functools
import os

import pytest
import torch
from huggingface_hub.utils import _cache_assets
from hypothesis import settings

from tests import agents, sessions, tiny
from tests.cuda.devices import group_of_one  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ["TRUETUNE_CPU_BF16"] = "0"  # so that `auto` is fp32 on any processor
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):  # tests never touch the developer's own
    os.environ.pop(name, None)

pytest_plugins = ["tests.commands", "tests.finished", "tests.mlflow_server", "tests.prompted", "tests.s3_server"]


torch.set_num_threads(1)  # the models are tiny, and `make test` runs two processes


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under pytest-xdist, one process takes all tests of the shared cluster, and any other file stays together."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("cluster" if "cluster" in item.fixturenames else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    """For this process, and for those that it starts."""
    os.environ["HF_ASSETS_CACHE"] = _cache_assets.HF_ASSETS_CACHE = str(tmp_path_factory.mktemp("assets"))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sessions.OPEN:
        yield


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model of a family, made once."""

    @functools.cache
    def model_of(family, **settings):
        return tiny.save_model(tmp_path_factory.mktemp(family), family, **settings)

    return model_of


@pytest.fixture(scope="session")
def llama(model_of):
    return model_of("llama")


@pytest.fixture(scope="session")
def gemma(model_of):
    """A teacher: wider than `llama`, and with soft caps."""
    return model_of("gemma2", hidden_size=48)


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return agents.save_model(tmp_path_factory.mktemp("agent"))
