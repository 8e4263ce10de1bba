"""Turns an exception that came through Ray into the error that the user should see."""

from ray.exceptions import RuntimeEnvSetupError

from ingest.config.secrets import scrubbed
from ingest.errors import IngestError, SetupError, cause_of
from ingest.graph.cluster import health


def unwrap_error(error: BaseException) -> IngestError | None:
    """Returns the `IngestError` that explains an exception from Ray, or None if there is none.

    That is the error that Ray has wrapped, the death of Ray itself, or a failed `runtime_env`.
    """
    if not isinstance(error, RuntimeEnvSetupError):
        return cause_of(error) or health.failure()
    lines = scrubbed(getattr(error, "cause", error)).strip().splitlines()
    reason = next((line for line in reversed(lines) if "ERROR: " in line), lines[-1])
    return SetupError(
        f"Ray cannot build the workers' environment ({reason.strip().rstrip('.')}). Correct "
        "loader.runtime_env. The whole log is runtime_env_agent.log, in that node's Ray logs."
    )
