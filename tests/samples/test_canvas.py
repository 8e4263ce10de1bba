from ingest.catalog import Column
from ingest.samples.cameras.canvas import Canvases


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    canvases = Canvases({"top": Column((3, 4, 4), "uint8")}, is_channels_last=False)
    first = canvases.take(2)["top"]
    first[...], address, view = 7, first.ctypes.data, first[1, 0]
    del first
    assert canvases.take(2)["top"].ctypes.data != address and (view == 7).all()
    del view
    again = canvases.take(2)["top"]
    assert again.ctypes.data == address and not again.any()
