"""moto's S3 server on loopback."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import pytest


@dataclass
class Bucket:
    """An empty bucket. `client` is boto3's, so a test can check an object without s3fs."""

    name: str
    endpoint: str
    client: Any

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "key": "testing", "secret": "testing"}

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]


def aws_environment(endpoint):
    """Variables that keep an AWS client at `endpoint`, and away from real credentials and metadata services."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def confine_aws(monkeypatch, endpoint):
    """Put `aws_environment` in place of every AWS setting, for this process and its children."""
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    for name, value in aws_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    # A cached file system would keep the endpoint and the credentials of an earlier test.
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="session")
def s3_server():
    import logging

    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new `Bucket`. Its `url` works with `storage_options=s3.options`, and through the environment without."""
    import boto3

    confine_aws(monkeypatch, s3_server)
    client = boto3.client("s3", endpoint_url=s3_server)
    bucket = Bucket(f"test-{uuid.uuid4().hex[:12]}", s3_server, client)
    client.create_bucket(Bucket=bucket.name)
    yield bucket
    client.close()
