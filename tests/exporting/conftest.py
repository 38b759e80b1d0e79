import shutil

import pytest

from tests.exporting.tiny_models import port, save_llama


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A bfloat16 Llama that no test may change."""
    return save_llama(tmp_path_factory.mktemp("published"))


@pytest.fixture
def base(published, tmp_path):
    return shutil.copytree(published, tmp_path / "base")


@pytest.fixture(scope="session")
def ported(published):
    return port(published)


@pytest.fixture
def bucket(s3, server, monkeypatch):
    """A bucket that only its `options` lead to: without them, a request reaches the test's empty web server."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return s3
