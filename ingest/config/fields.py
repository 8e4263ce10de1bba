"""The types of settings' values, and the base class of every section."""

import inspect
import os
import textwrap
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from ingest.config import limits
from ingest.config.secrets import has_url_credentials
from ingest.errors import did_you_mean

_ATTRIBUTES = "\n\nAttributes:\n"


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _without_credentials(location: str) -> str:
    if has_url_credentials(location):
        raise ValueError("has credentials in its URL. Move them to storage_options")
    return location


Int = Annotated[int, Field(gt=-(2**63), lt=2**63), BeforeValidator(_not_bool)]
Index = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_not_bool)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
Side = Annotated[int, Field(ge=1, le=limits.IMAGE_SIDE), BeforeValidator(_not_bool)]
Offset = Annotated[
    int, Field(ge=-limits.WINDOW_REACH, le=limits.WINDOW_REACH), BeforeValidator(_not_bool)
]
Location = Annotated[
    str, Field(min_length=1), BeforeValidator(_as_text), AfterValidator(_without_credentials)
]
Fit = Literal["pad_center", "pad_top_left", "stretch", "crop"]
Pixels = Literal["one_channel", "rgb8"]


def absolute(location: str) -> str:
    """Returns a local path as an absolute one, with ~ expanded. A URL is unchanged."""
    return location if "://" in location else os.path.abspath(os.path.expanduser(location))


def _without_attributes(schema: dict[str, Any]) -> None:
    """Removes the list of settings from a model's description, as each has one in the schema."""
    schema["description"] = schema.get("description", "").partition(_ATTRIBUTES)[0]


class Section(BaseModel):
    """The base of every model of settings. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
        json_schema_extra=_without_attributes,
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Lists the settings in the class's docstring, as `help` omits attribute docstrings."""
        entries = (
            f"{key}: {field.description}".replace("\n", "\n    ")
            for key, field in cls.model_fields.items()
        )
        listed = textwrap.indent("\n".join(entries), "    ")
        cls.__doc__ = inspect.cleandoc(cls.__doc__ or "") + _ATTRIBUTES + listed

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        if value is None:  # A YAML heading with nothing under it.
            return {}
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise PydanticCustomError(
                    "unknown_key",
                    "unknown key '{key}'. {hint}",
                    {"key": str(key), "hint": did_you_mean(str(key), cls.model_fields)},
                )
        return value
