"""A camera's picture for each row of a bag, read from its own chunk."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from ingest.arrays import Ints
from ingest.datasets import sync
from ingest.datasets.features import Feature
from ingest.datasets.mcap import images
from ingest.datasets.mcap.records import NO_CHUNK, read_places
from ingest.datasets.mcap.rows import BagRows
from ingest.datasets.pictures import Gops, Pictures
from ingest.datasets.source import BULK_IMAGE_GOP
from ingest.storage.files import File

OpenFile = Callable[[int], File]  # It takes the number of one of the bag's files.


class CameraRows:
    """Where each row's picture lies. A frame's number is that of its row."""

    def __init__(self, rows: BagRows, camera: Feature) -> None:
        found, self._channels = rows.bag.camera(camera.key), rows.features[camera.key].channels
        self.form, self._places, self._packets = found.form, found.places, found.packets
        usual, own = rows.features[camera.key].declared, found.form.declaration()
        if any(usual.get(key) != own.get(key) for key in ("dtype", "info")):
            raise rows.bag.fault(camera.key, f"has {found.form}, unlike the other bags")
        self._label = f"{camera.key!r} in {rows.bag.label}"
        # These are copies, so that it does not keep the scans mapped.
        self._chunks = [np.array(scan.arrays.get("chunks", ())) for scan in rows.bag.scans]
        self._shown = sync.latest_messages(found.times, rows.times, None).message
        self.nbytes = sum(array.nbytes for array in (*self._chunks, self._places, self._shown))
        self.nbytes += self._packets.nbytes if self._packets else 0

    @cached_property
    def gop(self) -> int:
        """How many rows share a typical row's GOP, or else its compressed chunk."""
        if self._packets:
            groups, most = self._packets.entry[self._shown], len(self._shown)
        else:
            file, chunk = self._places[self._shown, :2].T
            alone = -1 - np.arange(len(chunk))
            groups, most = np.where(chunk == NO_CHUNK, alone, file << 32 | chunk), BULK_IMAGE_GOP
        sizes = np.unique(groups, return_counts=True)[1]
        return min(int(np.median(np.repeat(sizes, sizes))), most)

    def gops(self) -> Gops | None:
        if self._packets is None or self.gop == 1:
            return None
        entries = self._packets.entry[self._shown]
        return Gops(np.flatnonzero(np.diff(entries, prepend=-1, append=-1)))

    def pictures(self, camera: Feature, rows: Ints, open_file: OpenFile) -> Pictures:
        read = partial(self._read, open_file)
        if self._packets:
            return self._packets.clips(self._label, self._shown[rows], read)
        found = read(self._shown[rows])
        return [images.to_picture(data, self.form, camera, self._channels) for data in found]

    def _read(self, open_file: OpenFile, messages: Ints) -> list[bytes]:
        by_file: dict[int, list[list[int]]] = {}
        places = self._places[messages].tolist()
        for file, *place in places:
            by_file.setdefault(file, []).append(place)
        found = {
            file: iter(read_places(open_file(file), self._chunks[file], some))
            for file, some in by_file.items()
        }
        return [images.payload(next(found[place[0]]), self.form) for place in places]
