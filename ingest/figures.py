"""What all figures are drawn with."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """Shows in Jupyter without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def axes_grid(rows: int, columns: int, height: float) -> tuple[Figure, Any]:
    figure = NotebookFigure(figsize=(9, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def plain_text(text: object) -> str:
    """Users' text, which matplotlib must not read as a formula."""
    return str(text).replace("$", r"\$")


def show_frame(axes: Any, frame: Any, title: str) -> None:
    frame = np.asarray(frame.cpu() if hasattr(frame, "cpu") else frame)
    axes.imshow(frame[0] if len(frame) == 1 else frame.transpose(1, 2, 0))
    axes.set_title(plain_text(title), fontsize=7)


def frame_grid(rows: list[list[tuple[Any, str]]], columns: int) -> Figure:
    """Each of `rows` lists frames with their titles."""
    figure, grid = axes_grid(len(rows), columns, len(rows) * (0.35 + 7 / columns))
    for axes in grid.flat:
        axes.set_axis_off()
    for line, pictures in zip(grid, rows, strict=True):
        for axes, picture in zip(line, pictures, strict=False):
            show_frame(axes, *picture)
    return figure
