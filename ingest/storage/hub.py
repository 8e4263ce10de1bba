"""Parses paths on the Hugging Face Hub, and resolves their revisions to commits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from ingest.errors import ConfigError, SetupError

_PATH = re.compile(
    r"hf://(?:datasets/|(?P<bucket>buckets/))?(?P<repository>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?P<folder>/.*)?"
)


@dataclass(frozen=True)
class HubPath:
    """The parts of an `hf://` location."""

    repository: str  # owner/name.
    revision: str | None  # A branch, a tag or a commit. None is the main branch.
    folder: str  # Empty, or starting with a slash.
    is_bucket: bool = False  # A bucket is plain storage, with no revisions.

    @classmethod
    def parse(cls, location: str) -> "HubPath":
        if not (match := _PATH.fullmatch(location)):
            raise ConfigError(f"Write {location} as hf://owner/name, or hf://owner/name@revision.")
        if match["bucket"] and match["revision"]:
            raise ConfigError(f"{location} is a bucket, which has no revisions. Remove the @ part.")
        folder = match["folder"] or ""
        return cls(match["repository"], match["revision"], folder, bool(match["bucket"]))

    def at(self, commit: str | None) -> str:
        """Returns the path as `HfFileSystem` spells it, at `commit` if one is given."""
        if self.is_bucket:
            return f"buckets/{self.repository}{self.folder}"
        revision = commit or self.revision
        return f"datasets/{self.repository}{f'@{revision}' if revision else ''}{self.folder}"

    def url(self, name: str, commit: str | None, endpoint: str | None) -> str:
        """Returns the URL that resolves the file `name` below this path."""
        from huggingface_hub import constants

        root = endpoint or constants.ENDPOINT
        file = quote(f"{self.folder.rstrip('/')}/{name}".rstrip("/"))  # The path may be the file.
        if self.is_bucket:
            return f"{root}/buckets/{self.repository}/resolve{file}"
        revision = quote(commit or unquote(self.revision or "main"), safe="")
        return f"{root}/datasets/{self.repository}/resolve/{revision}{file}"

    def find_commit(self, commit: str | None, options: Mapping[str, Any]) -> str | None:
        """Returns the revision's commit, or verifies the given one. A bucket has None."""
        from huggingface_hub import HfApi, errors

        api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
        if self.is_bucket:
            if not hasattr(api, "bucket_info"):  # openpi, GR00T and LeRobot 0.4 pin such releases.
                raise SetupError("This huggingface_hub is too old to read buckets. Upgrade it.")
            try:
                api.bucket_info(self.repository)
            except errors.BucketNotFoundError:
                raise self._not_found("bucket", "private") from None
            return None
        revision = commit or unquote(self.revision or "main")
        try:
            return str(api.dataset_info(self.repository, revision=revision, expand=["sha"]).sha)
        except errors.RepositoryNotFoundError:
            raise self._not_found("dataset", "private or gated") from None
        except errors.RevisionNotFoundError:
            fix = "Set this dataset's commit to one that it has" if commit else "Correct the path"
            raise ConfigError(
                f"The Hub's dataset {self.repository!r} has no revision {revision!r}. {fix}."
            ) from None

    def _not_found(self, kind: str, restricted: str) -> ConfigError:
        return ConfigError(
            f"The Hub has no {kind} {self.repository!r} that you may read. Correct the path, or "
            f"for a {restricted} one set HF_TOKEN on every node."
        )
