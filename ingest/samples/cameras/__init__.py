"""Turns pictures into the pixels of a block.

In: an `EpisodeSlice`'s packets, image files and arrays. Out: the block's camera arrays, filled at
each stream's size. `decoding.py` drives that, `pixels.py` converts colour and depth, `resize.py`
fits a frame to its size, and `canvas.py` provides the arrays.
"""
