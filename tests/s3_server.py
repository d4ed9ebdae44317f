"""A real S3 server: seaweedfs, whose `weed` has to be on the PATH."""

import os
import shutil
import uuid
from contextlib import contextmanager

import pytest
from pyarrow.fs import S3FileSystem

from tests.commands import free_port
from tests.daemons import daemon

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "key-id-7c1f0a", "AWS_SECRET_ACCESS_KEY": "secret-5be2d9"}
SETTINGS = CREDENTIALS | {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
BUCKET = "bucket"
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # before the first S3 client of this process is made


@contextmanager
def s3_server(folder):
    """Yields the environment that reaches it. It has one bucket."""
    ports = {name: free_port() for name in [*PORTS, "s3.port.iceberg"]}
    options = ["-s3", "-ip=127.0.0.1", "-dir=.", "-master.volumeSizeLimitMB=256", "-volume.max=50"]
    command = ["weed", "server", *options, "-master.telemetry=false", *(f"-{n}={port}" for n, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    client = S3FileSystem(
        access_key=CREDENTIALS["AWS_ACCESS_KEY_ID"],
        secret_key=CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        region=SETTINGS["AWS_REGION"],
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )

    def takes_writes():
        client.create_dir(BUCKET)
        with client.open_output_stream(f"{BUCKET}/ready") as file:
            return file.write(b"yes")

    with daemon(command, folder / "weed.log", takes_writes, env=os.environ | SETTINGS):
        yield SETTINGS | {"AWS_ENDPOINT_URL": endpoint}


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """This process reaches it too."""
    if not shutil.which("weed"):
        pytest.skip("needs seaweedfs")
    with s3_server(tmp_path_factory.mktemp("s3")) as reaching, pytest.MonkeyPatch.context() as patch:
        for name, value in reaching.items():
            patch.setenv(name, value)
        yield reaching


@pytest.fixture
def remote(s3):
    """An empty folder in the bucket."""
    from truetune.storage.location import locate

    return locate(f"s3://{BUCKET}/{uuid.uuid4().hex}")
