"""A video file together with the index of its packets."""

from dataclasses import dataclass

from ingest.storage.files import File
from ingest.video.track import Track


@dataclass(frozen=True)
class Video:
    """An indexed file. `nbytes` is the memory that its index counts as, in a `MemoryCache`."""

    file: File
    track: Track
    nbytes: int

    def with_hidden_end(self) -> "Video":
        """Returns the video as if its edit list went on to the last packet."""
        track = self.track.with_hidden_end()
        return Video(self.file, track, track.nbytes)
