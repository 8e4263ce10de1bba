import functools

import pyarrow.fs
import pytest


@pytest.fixture
def s3_fails_at_once(monkeypatch):
    """Turns off the retries of the S3 client itself, which take seconds before ours begin."""
    once = pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1)
    client = functools.partial(pyarrow.fs.S3FileSystem, retry_strategy=once)
    monkeypatch.setattr("pyarrow.fs.S3FileSystem", client)
