"""The features that a LeRobot dataset has besides its declared ones: language and scores."""

from contextlib import suppress
from functools import cached_property

from ingest.datasets.extras import Extras
from ingest.datasets.features import Feature
from ingest.datasets.lerobot.source import LeRobotSource
from ingest.datasets.lerobot.tasks import read_subtasks, read_task_texts
from ingest.datasets.tables.language import (
    EVENTS,
    PERSISTENT,
    ROLES,
    STYLES,
    NumberedText,
    StyledText,
    TextFeature,
)
from ingest.datasets.tables.table_files import ADVANTAGES
from ingest.errors import DataError

_AS_TEXT = {"dtype": "string"}


class LeRobotExtras(Extras):
    """Adds LeRobot's language columns, subtasks, annotations and scores."""

    _source: LeRobotSource

    @cached_property
    def found_tables(self) -> dict[str, str]:
        """The files of LeRobot's scores and of OpenTau's advantages, by their names as tables."""
        store = self._source.store
        scores = [name for name in store.files_under("scores") if name.endswith(".parquet")]
        found = {"advantages": ADVANTAGES} if store.exists(ADVANTAGES) else {}
        return found | {
            name.removeprefix("scores/").removesuffix(".parquet"): name for name in scores
        }

    def has_undeclared_video(self, key: str) -> bool:
        info = self._source.info
        with suppress(DataError):
            if (path := info.video_path) and key not in info.features:
                return self._source.store.exists(path.fill(key, dict.fromkeys(path.fields, 0)))
        return False

    def language(self, key: str) -> Feature | None:
        features = self._source.info.features
        prefix, _, rest = ("language.subtask" if key == "subtask" else key).partition(".")
        style, _, role = rest.partition(".")
        if prefix != "language" or style not in STYLES or role not in ("", *ROLES):
            return None
        if (column := STYLES[style]) in features:
            return StyledText(
                key, "string", (), "str", _AS_TEXT, column=column, style=style, role=role or None
            )
        if rest == "subtask" and "subtask_index" in features:
            label, texts = read_subtasks(self._source.store)
            return _numbered(key, "subtask_index", texts, label)
        return None

    def as_text(self, feature: Feature, name: str) -> Feature:
        source, key = self._source, feature.key
        if key in (PERSISTENT, EVENTS) and feature.kind == "unsupported":
            return TextFeature(key, "string", (), "str", _AS_TEXT, column=key)
        if not (name.startswith("annotation.") or key.startswith("annotation.")):
            return feature
        annotated = {a.key for n, a in self.aliases.items() if n.startswith("annotation.")}
        if key not in annotated or feature.kind != "number" or feature.shape:
            return feature
        label, texts = read_task_texts(source.store, source.info)
        # A standard column gets another key, since every sample has it as a number too.
        text_key = key if key.startswith("annotation.") else name
        return _numbered(text_key, key, texts, label)


def _numbered(key: str, column: str, texts: dict[int, tuple[str, ...]], label: str) -> Feature:
    """Returns the text feature for a column of numbers that index `texts`."""
    table = {number: listed[0] for number, listed in texts.items() if len(listed) == 1}
    return NumberedText(
        key, "string", (), "str", _AS_TEXT, column=column, table=table, table_label=label
    )
