"""Settles what raw recordings do not state: their rate, their task, and how pictures are stored."""

import io
import itertools
import os
from pathlib import Path
from typing import Protocol

from ingest.catalog import Catalog, DatasetEntry
from ingest.datasets.recordings.source import RecordingSource
from ingest.jobs.check.orientation import (
    MAX_SHOWN,
    REPORT_COMMAND,
    CameraQuestion,
    Settings,
    as_text,
    camera_questions,
    colour_doubt,
    draw_choices,
    maybe_bgr,
    unconfirmed_cameras,
)
from ingest.jobs.init.draft import Draft, Setting, inline
from ingest.storage.files import Store

_EXAMPLE = {"channels": "bgr", "rotate": 180, "flip": "vertical"}


class Asker(Protocol):
    """Puts questions to the user. None means no answer, and `init` then marks a guess."""

    def fps(self, dataset: str, usual: float | None) -> float | None: ...

    def task(self, dataset: str) -> str | None: ...

    def camera(self, question: CameraQuestion) -> Settings | None: ...


def add_tasks(draft: Draft, catalog: Catalog, asker: Asker | None) -> None:
    """Asks for the instruction of each recording that has none, or else says where it goes."""
    answers = {}
    for dataset in catalog.datasets:
        if isinstance(dataset.source, RecordingSource) and "" in dataset.tasks:
            if task := asker and asker.task(dataset.name):
                answers[dataset.name] = {"task": task}
            else:
                lacking = "Some of its rows" if any(dataset.tasks) else "Its files"
                text = f"{lacking} have no instruction. If the policy takes one, set task."
                draft.notify(dataset.name, "task", text)
    draft.set_datasets(answers)


def add_pictures(
    draft: Draft, datasets: list[DatasetEntry], asker: Asker | None, file: Path
) -> Path | None:
    """Asks about each camera, or else marks a guess. Returns the image of the choices, if any.

    The `datasets` are without the settings that `check` suggested. `file` is the config's.
    """
    found = (q for dataset in datasets for q in camera_questions(draft.config, dataset))
    questions = list(itertools.islice(found, MAX_SHOWN))
    answers = {(q.dataset, q.key): asker.camera(q) for q in questions} if asker else {}
    unanswered = [q for q in questions if not answers.get((q.dataset, q.key))]
    image = _save(unanswered, file) if unanswered else None
    shown, settings = {(q.dataset, q.key) for q in unanswered}, {}
    for dataset, entry in zip(datasets, draft.config.mixture.datasets, strict=True):
        pictures = entry.model_dump(exclude_unset=True).get("pictures", {})
        place, guessed = ("datasets", dataset.name, "pictures"), []
        for key in unconfirmed_cameras(dataset):
            if answer := answers.get((dataset.name, key)):
                pictures[key] = answer
            elif key in pictures:
                reason = dataset.source.picture_hints[key].reason
                text = f"Guess: {key} needs {as_text(pictures[key])}, since {reason}."
                draft.notify(dataset.name, "pictures", text)
            else:
                guessed.append(key)
        where = REPORT_COMMAND
        if image and any(name == dataset.name for name, _ in shown):
            where = image.name
        if doubted := maybe_bgr(dataset, guessed):
            text = colour_doubt(dataset, doubted, where)
            draft.notify(dataset.name, "pictures", f"{text} use the config's commented line.")
            draft.comment(place, Setting(f"pictures: {inline(pictures | doubted)}"))
        elif guessed:
            reason = f"the pictures are upright, with the right colours. {where} shows them."
            draft.guess(place, reason, [f"pictures: {inline({guessed[0]: _EXAMPLE})}"])
        settings[dataset.name] = {"pictures": pictures} if pictures else {}
    draft.set_datasets(settings)
    return image


def _save(questions: list[CameraQuestion], file: Path) -> Path:
    """Writes the choices beside the config, under a name that no other file has."""
    ends = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    images = (file.with_name(f"{file.stem}-pictures{end}.png") for end in ends)
    image = next(image for image in images if not os.path.lexists(image))
    draw_choices(questions).savefig(content := io.BytesIO(), format="png", dpi=140)
    Store(str(file.parent)).write(image.name, content.getvalue())
    return image
