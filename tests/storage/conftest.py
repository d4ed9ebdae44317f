import pytest
from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

from tests.storage.stand_ins import S3Proxy
from truetune.storage import arrow_path, retries
from truetune.storage.location import locate


@pytest.fixture
def proxy(s3):
    with S3Proxy(s3["AWS_ENDPOINT_URL"]).serving() as proxy:
        yield proxy


@pytest.fixture
def proxied(remote, proxy):
    """The folder `remote`, as reached through the proxy."""
    return locate(f"{remote}?endpoint_override={proxy.url}")


@pytest.fixture
def no_pauses(monkeypatch):
    """Takes the pauses out of our retries, and leaves out pyarrow's own, which take 6 s a request."""
    connect, known = arrow_path._connect, {}

    def connect_without_retries(*root):
        if root not in known:
            store, top = connect(*root)
            settings = store.__reduce__()[1][0] | {"region": "us-east-1", "proxy_options": None}
            known[root] = S3FileSystem(**settings, retry_strategy=AwsStandardS3RetryStrategy(max_attempts=1)), top
        return known[root]

    monkeypatch.setattr(arrow_path, "_connect", connect_without_retries)
    monkeypatch.setattr(arrow_path, "_answered", set())
    monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0)
    monkeypatch.setattr(retries, "_given_up", set())
