"""Validates settings against the schema, and words pydantic's errors for users."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ingest.config.secrets import may_hold_secrets, redact_override
from ingest.errors import ConfigError

_Model = TypeVar("_Model", bound=BaseModel)


def validate(model: type[_Model], tree: Any) -> _Model:
    """Builds a model from nested dicts, or raises one `ConfigError` that lists every problem."""
    try:
        return model.model_validate(tree)
    except ValidationError as error:
        problems = error.errors()
        # A list whose entries failed is also reported as too short, which misleads.
        causes = [p for p in problems if p["type"] != "too_short" or not p["input"]]
        raise ConfigError("\n".join(map(_explain, causes or problems))) from None


def _explain(problem: ErrorDetails) -> str:
    """Returns one line with the setting's path, the problem and, unless secret, the value."""
    path = [str(step) for step in problem["loc"]]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "unknown_key":
        key = redact_override(".".join([*path, problem["ctx"]["key"]]))
        return f"{key}: unknown key. {problem['ctx']['hint']}"
    if problem["type"] == "missing":
        message = "is required. Add it"
    elif problem["type"] == "tuple_type":
        message = "should be a list"
    elif problem["type"] == "model_type":
        message = "should be a mapping of keys to values"
    found = repr(problem["input"])
    if not (isinstance(problem["input"], dict) or may_hold_secrets(f"{path} {found}")):
        message += f" (found {found[:80]})"
    return f"{'.'.join(path)}: {message}."
