from tests.storage.s3 import s3, s3_server  # noqa: F401
