"""The features that a LeRobot dataset has besides its declared ones: language and scores."""

from contextlib import suppress
from functools import cached_property

from ingest.datasets.extras import Extras
from ingest.datasets.features import Feature
from ingest.datasets.lerobot.meta import read_subtasks, read_task_texts
from ingest.datasets.lerobot.source import LeRobotSource
from ingest.datasets.tables import language as text
from ingest.datasets.tables.table_files import ADVANTAGES
from ingest.datasets.tasks import Texts
from ingest.errors import DataError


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
        if prefix != "language" or style not in text.STYLES or role not in ("", *text.ROLES):
            return None
        if (column := text.STYLES[style]) in features:
            return text.StyledText(key, column=column, style=style, role=role or None)
        if rest == "subtask" and "subtask_index" in features:
            return _numbered(key, "subtask_index", *read_subtasks(self._source.store))
        return None

    def as_text(self, feature: Feature, name: str) -> Feature:
        source, key = self._source, feature.key
        if key in (text.PERSISTENT, text.EVENTS) and feature.kind == "unsupported":
            return text.TextFeature(key, column=key)
        if not (name.startswith("annotation.") or key.startswith("annotation.")):
            return feature
        annotated = {a.key for n, a in self.aliases.items() if n.startswith("annotation.")}
        if key not in annotated or feature.kind != "number" or feature.shape:
            return feature
        # A standard column gets another key, since every sample has it as a number too.
        text_key = key if key.startswith("annotation.") else name
        return _numbered(text_key, key, *read_task_texts(source.store, source.info))


def _numbered(key: str, column: str, label: str, texts: Texts) -> Feature:
    """Returns the text feature for a column of numbers that index `texts`."""
    table = {number: listed[0] for number, listed in texts.items() if len(listed) == 1}
    return text.NumberedText(key, column=column, table=table, table_label=label)
