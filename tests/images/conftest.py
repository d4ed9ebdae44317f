import functools

import pytest

from tests import pictures


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a tiny model that sees, made once."""
    return functools.cache(lambda family, **more: pictures.save_model(tmp_path_factory.mktemp(family), family, **more))
