"""How a camera's stored pictures differ from what it saw."""

from typing import Literal

from ingest.config.fields import Section


class PictureConfig(Section):
    """The corrections of one camera's stored pictures. They come before the resize."""

    channels: Literal["rgb", "bgr"] | None = None
    """The order of the stored colours. Null uses what the file states, or else `rgb`. Serving
    always takes RGB."""
    rotate: Literal[0, 90, 180, 270] = 0
    """Rotates each picture clockwise by this many degrees. Serving repeats it."""
    flip: Literal["vertical", "horizontal"] | None = None
    """After `rotate`, swaps top and bottom (`vertical`), or left and right (`horizontal`). Serving
    repeats it."""
    applied: bool = False
    """True says that the stored frames are rotated and flipped already, as `ingest prepare` leaves
    them. Then only serving does it."""
