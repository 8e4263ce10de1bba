"""Creates the pyarrow filesystem for a URL's scheme and a config's `storage_options`."""

import functools
import json
import os
from datetime import datetime, timedelta
from typing import Any

import cachetools
import pyarrow.fs as pafs
import pydantic

from ingest.config.secrets import scrubbed
from ingest.errors import ConfigError, SetupError

_TIME, _DURATION = pydantic.TypeAdapter(datetime), pydantic.TypeAdapter(timedelta)
# Without this, a client that finds no credentials looks for them for a quarter of an hour.
_GCS_RETRY_S = 15


def filesystem_for(scheme: str, bucket: str, options: dict[str, Any]) -> pafs.FileSystem:
    """Returns the filesystem, which all callers in a process with equal options share."""
    is_aws = not (os.getenv("AWS_ENDPOINT_URL") or os.getenv("AWS_ENDPOINT_URL_S3"))
    if scheme == "s3" and is_aws and not {"region", "endpoint_override"} & options.keys():
        options = options | _bucket_region(bucket)
    return _create(scheme, options)


def _time_as_text(value: object) -> str:
    if not isinstance(value, datetime | timedelta):
        raise ConfigError(f"storage_options hold a {type(value).__name__}. Give text and numbers.")
    return str(value)


@cachetools.cached({}, key=lambda *given: json.dumps(given, sort_keys=True, default=_time_as_text))
def _create(scheme: str, options: dict[str, Any]) -> pafs.FileSystem:
    try:
        if scheme == "s3":
            return pafs.S3FileSystem(**options)
        if scheme == "gs":
            return pafs.GcsFileSystem(**_gcs_arguments(options))
        if scheme == "hf":
            from huggingface_hub import HfFileSystem

            return pafs.PyFileSystem(pafs.FSSpecHandler(HfFileSystem(**options)))
    except ImportError as error:
        raise SetupError(
            f"Cannot read {scheme}:// ({error}). Install ingest's hub extra."
        ) from None
    except (TypeError, ValueError) as error:
        reason = scrubbed(error, {"storage_options": options})
        raise ConfigError(f"storage_options for {scheme}:// are not accepted: {reason}") from None
    if scheme != "file":
        raise ConfigError(f"Cannot read {scheme}:// paths. Use a folder, s3://, gs:// or hf://.")
    return pafs.LocalFileSystem()


def _gcs_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Converts times, which a config gives as seconds or ISO text, to the objects pyarrow takes."""
    limit = _DURATION.validate_python(options.get("retry_time_limit") or _GCS_RETRY_S)
    arguments = options | {"retry_time_limit": limit}
    if expiry := options.get("credential_token_expiration"):
        arguments["credential_token_expiration"] = _TIME.validate_python(expiry)
    return arguments


@functools.cache
def _bucket_region(bucket: str) -> dict[str, str]:
    """Returns the option for a bucket's region, without which AWS serves only the default one."""
    try:
        return {"region": pafs.resolve_s3_region(bucket)}
    except (OSError, ValueError):  # The first read will say what is wrong, if anything is.
        return {}
