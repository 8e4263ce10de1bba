"""Finds the user's mistake in an error that came through Ray."""

from ray.exceptions import RuntimeEnvSetupError

from ingest.config.secrets import scrubbed
from ingest.errors import IngestError, SetupError, cause_of
from ingest.graph.cluster import health


def unwrap_error(error: BaseException) -> IngestError | None:
    """Our own error behind one of Ray's, or None if it has another cause."""
    if not isinstance(error, RuntimeEnvSetupError):
        return cause_of(error) or health.loss()
    lines = scrubbed(getattr(error, "cause", error)).strip().splitlines()
    reason = next((line for line in reversed(lines) if "ERROR: " in line), lines[-1])
    return SetupError(
        f"Ray cannot build the workers' environment ({reason.strip().rstrip('.')}). Correct "
        "loader.runtime_env. The whole log is runtime_env_agent.log, in that node's Ray logs."
    )
