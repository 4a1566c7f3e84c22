"""A real S3 server, moto's, on loopback."""

import itertools
import os
import socket
import subprocess
import sys

import pytest

from tests.support.servers import eventually, free_port

_BUCKET_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def s3_server():
    """Its address."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:

        def listens():
            assert server.poll() is None, "moto's server has ended"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of an empty bucket. This process and its children know of no other S3."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": s3_server,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    import fsspec

    kind, bucket = fsspec.get_filesystem_class("s3"), f"bucket-{next(_BUCKET_NUMBERS)}"
    kind.clear_instance_cache()
    kind(endpoint_url=s3_server, skip_instance_cache=True).mkdir(bucket)
    yield f"s3://{bucket}"
    kind.clear_instance_cache()
