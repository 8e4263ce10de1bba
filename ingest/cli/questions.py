"""Asks a user at a terminal for what raw recordings do not state."""

import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import typer

if TYPE_CHECKING:
    import numpy as np

    from ingest.jobs.check.orientation import CameraQuestion

T = TypeVar("T")
_MAX_QUESTIONS = 12  # Of each kind. The rest are left as they would be without a terminal.
_ACROSS, _MAX_SIDE = 3, 40  # Thumbnails in a row, and their size in characters.


def terminal(as_json: bool) -> "Terminal | None":
    """Returns the means to ask, unless nobody is there to answer."""
    is_attended = all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))
    return Terminal() if is_attended and not as_json else None


class Terminal:
    """Prompts on standard error. Each method returns None if it gets no answer."""

    def __init__(self) -> None:
        self._asked = Counter[str]()

    def fps(self, dataset: str, usual: float | None) -> float | None:
        def parse(text: str) -> float:
            if not 0 < (rate := float(text)) <= 100_000:
                raise ValueError
            return rate

        question = f"{dataset} states no rate. What is its frame rate, in Hz?"
        return self._ask("fps", question, f"{usual:g}" if usual else "", parse)

    def task(self, dataset: str) -> str | None:
        question = f"{dataset} has no instruction. What is its task? (Enter for none)"
        return self._ask("task", question, "", str)

    def camera(self, question: "CameraQuestion") -> dict[str, Any] | None:
        from ingest.jobs.check.orientation import as_text

        if self._asked["camera"] >= _MAX_QUESTIONS:
            return None
        settings, frames = zip(*question.choices(), strict=True)
        titles = ["1 as stored", *(f"{n} {as_text(s)}" for n, s in enumerate(settings[1:], 2))]
        lines = ["", f"{question.dataset}: {question.key}"]
        for at in range(0, len(frames), _ACROSS):
            lines += _thumbnails(titles[at : at + _ACROSS], frames[at : at + _ACROSS])
        lines += [f"Note that {question.reason}."] if question.reason else []
        typer.echo("\n".join(lines), err=True)

        def parse(text: str) -> dict[str, Any]:
            numbers = sorted({int(number) for number in text.replace(",", " ").split()})
            if not numbers or numbers[0] < 1 or numbers[-1] > len(settings):
                raise ValueError
            if sum(number > 2 for number in numbers) > 1:
                raise ValueError
            return {key: value for n in numbers for key, value in settings[n - 1].items()}

        hinted = [n for n, s in enumerate(settings, 1) if s.items() <= question.suggested.items()]
        text = "Which is right? Give a number, or 2 and one of 3 to 6"
        return self._ask("camera", text, " ".join(map(str, hinted or [1])), parse)

    def _ask(self, kind: str, question: str, default: str, parse: Callable[[str], T]) -> T | None:
        self._asked[kind] += 1
        while self._asked[kind] <= _MAX_QUESTIONS:
            text = typer.prompt(question, default, show_default=bool(default), err=True).strip()
            try:
                return parse(text) if text else None
            except ValueError:
                typer.echo(f"{text!r} is not one of the possible answers.", err=True)
        return None


def _thumbnails(titles: Sequence[str], frames: Sequence["np.ndarray"]) -> list[str]:
    """Draws frames [3, H, W] side by side. A character shows two pixels, one above the other."""
    import numpy as np
    from PIL import Image, ImageOps

    side = max(8, min(_MAX_SIDE, shutil.get_terminal_size().columns // _ACROSS - 2)) // 2 * 2
    columns = []
    for frame in frames:
        image = ImageOps.pad(Image.fromarray(frame.transpose(1, 2, 0)), (side, side))
        rows = np.asarray(image).tolist()
        pairs = (zip(rows[y], rows[y + 1], strict=True) for y in range(0, side, 2))
        columns.append(["".join(typer.style("▀", tuple(a), tuple(b)) for a, b in p) for p in pairs])
    heading = "  ".join(title.ljust(side) for title in titles)
    return [heading, *map("  ".join, zip(*columns, strict=True))]
