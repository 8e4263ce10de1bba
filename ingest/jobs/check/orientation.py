"""Asks whether a raw recording's pictures are BGR or upside down, which few files say."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.datasets.features import Correction
from ingest.datasets.recordings.source import RecordingSource
from ingest.errors import IngestError
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.faults import Fault
from ingest.samples.cameras.orientation import oriented

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Settings = dict[str, Any]  # A camera's entry in `pictures`.
_TURNS: list[Settings] = [{"rotate": 180}, {"flip": "vertical"}, {"rotate": 90}, {"rotate": 270}]
_TRIED_EPISODES = 4
MAX_SHOWN = 12  # Cameras.
REPORT_COMMAND = "`ingest check --report page.html`"


@dataclass(frozen=True)
class CameraQuestion:
    """A frame of a camera that has no entry in `pictures`, and the settings that it may need."""

    dataset: str
    key: str
    frame: np.ndarray  # uint8 [3, H, W], as it is delivered without an entry.
    channels: str  # The order that it was read in.
    suggested: Settings
    reason: str | None  # What the files say.

    def choices(self) -> list[tuple[Settings, np.ndarray]]:
        """Returns each setting with the frame that it gives. The first changes nothing."""
        other = "bgr" if self.channels == "rgb" else "rgb"
        found = [({"channels": self.channels}, self.frame), ({"channels": other}, self.frame[::-1])]
        return found + [(turn, oriented(self.frame, Correction(**turn))) for turn in _TURNS]


AskCamera = Callable[[CameraQuestion], Settings]


def unconfirmed_cameras(dataset: DatasetEntry) -> list[str]:
    """Returns the keys of a raw recording's colour cameras that are used, and not in `pictures`."""
    if not isinstance(dataset.source, RecordingSource):
        return []
    colour = (key for key, camera in dataset.cameras.items() if camera.kind in ("video", "image"))
    return [key for key in colour if key not in dataset.config.pictures]


def suggest_pictures(dataset: DatasetEntry, report: DatasetReport) -> None:
    """Lists the unconfirmed cameras in the report, and suggests what their files hint at."""
    report.unconfirmed_cameras = unconfirmed_cameras(dataset)
    for key in report.unconfirmed_cameras:
        if settings := _suggested(dataset, key):
            set_pictures(dataset, report, key, settings)
    report.warnings += (Fault(None, "metadata", text) for text in unheeded_hints(dataset))


def unheeded_hints(dataset: DatasetEntry) -> Iterator[str]:
    """Yields a message for what the files hint at, of the cameras that are not in `pictures`."""
    keys = unconfirmed_cameras(dataset)
    for key in keys:
        if settings := _suggested(dataset, key):
            reason = dataset.source.picture_hints[key].reason
            yield f"{key!r} seems to need {as_text(settings)} in pictures, since {reason}."
    if doubted := maybe_bgr(dataset, keys):
        yield f"{colour_doubt(dataset, doubted, REPORT_COMMAND)} set channels: bgr in pictures."


def maybe_bgr(dataset: DatasetEntry, keys: Sequence[str]) -> dict[str, Settings]:
    """Returns the entries of those cameras that some recorders store as BGR, without saying so.

    Only a person can tell, so these are never applied unasked.
    """
    hints = {key: dataset.source.picture_hints.get(key) for key in keys}
    doubted = (k for k, h in hints.items() if h and h.settings.channels and not h.is_stated)
    return {key: {"channels": "bgr"} for key in doubted}


def colour_doubt(dataset: DatasetEntry, keys: Collection[str], where: str) -> str:
    """Returns the request to look at the cameras of `maybe_bgr`. The remedy has to follow it."""
    reason = dataset.source.picture_hints[next(iter(keys))].reason
    return (
        f"{', '.join(keys)} may be BGR, since {reason}. Look at the pictures: {where} shows them. "
        "If red and blue are swapped,"
    )


def set_pictures(dataset: DatasetEntry, report: DatasetReport, key: str, value: Settings) -> None:
    """Adds a camera's entry to the dataset's suggested settings."""
    report.fix["pictures"] = suggested_pictures(dataset, report) | {key: value}


def suggested_pictures(dataset: DatasetEntry, report: DatasetReport) -> dict[str, Settings]:
    """Returns the dataset's `pictures`, with what has been suggested so far."""
    given = dataset.config.model_dump(mode="json", exclude_unset=True).get("pictures", {})
    return dict(report.fix.get("pictures", given))


def camera_questions(config: Config, dataset: DatasetEntry) -> Iterator[CameraQuestion]:
    """Yields a question for each unconfirmed camera of which a frame can be read."""
    from ingest import plots  # Matplotlib is slow to import.

    slots = dataset.selection.episode_slots[:_TRIED_EPISODES].tolist()
    for key in unconfirmed_cameras(dataset):
        stream = next(name for name, b in dataset.bindings.items() if b.feature.key == key)
        hint, is_bgr = dataset.source.picture_hints.get(key), dataset.cameras[key].correction.is_bgr
        with suppress(IngestError):  # The dataset's faults say why.
            places = [(slot, 0.5) for slot in slots]
            for frame, _ in plots.camera_frames(config, dataset, stream, places):
                channels, reason = "bgr" if is_bgr else "rgb", hint.reason if hint else None
                yield CameraQuestion(
                    dataset.name, key, frame, channels, _suggested(dataset, key), reason
                )
                break


def draw_choices(questions: Sequence[CameraQuestion]) -> "Figure":
    """Draws a row for each camera: a frame as it is stored, and with each setting."""
    from ingest import plots

    rows = []
    for question in questions:
        (_, stored), *others = question.choices()
        rows.append([(stored, "as stored"), *((frame, as_text(s)) for s, frame in others)])
    headings = [f"{question.dataset}: {question.key}" for question in questions]
    return plots.titled_rows(headings, rows)


def as_text(settings: Mapping[str, Any]) -> str:
    return "{" + ", ".join(f"{key}: {value}" for key, value in settings.items()) + "}"


def _suggested(dataset: DatasetEntry, key: str) -> Settings:
    """Returns the turn that the files state. An order of channels is either in force, or unsure."""
    hint = dataset.source.picture_hints.get(key)
    return hint.settings.model_dump(exclude_defaults=True, exclude={"channels"}) if hint else {}
