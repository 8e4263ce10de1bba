"""The settings of a side table."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from ingest.config.fields import Index, Location, Section


class TableConfig(Section):
    """A side table's file and, for a CSV, how it was saved. A plain path stands for `{path}`."""

    path: Location
    """A parquet or CSV file. The other settings are for a CSV."""
    encoding: str | None = None
    """Python's name for it, such as `cp1252` or `gbk`. Null: UTF-8, UTF-16 or UTF-32."""
    skip: Index | None = None
    """The number of lines above the header. Null: those before the first with `episode_index`."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character between cells. Null: a comma, semicolon, tab or bar."""
    decimal_separator: Literal[".", ","] | None = None
    """Null: either, except in a column where it may separate thousands."""
    thousands: Literal[".", ",", " ", "'"] | None = None
    """The thousands separator. Null: a column that has one is text."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("is no text encoding. Give one such as cp1252 or gbk") from None
        return name

    @property
    def csv_options(self) -> dict[str, Any]:
        """The settings that are given, other than the path."""
        return self.model_dump(exclude={"path"}, exclude_none=True)


def _as_table(value: Any) -> Any:
    return {"path": value} if isinstance(value, str | os.PathLike) else value


def _shortest(table: TableConfig) -> Any:
    return {"path": table.path, **table.csv_options} if table.csv_options else table.path


Table = Annotated[TableConfig, BeforeValidator(_as_table), PlainSerializer(_shortest)]
