"""The first stage of a block, which does all its I/O.

In: the samples that the plan chose. Out: an `EpisodeSlice` for each of their episodes, with its
windows of numbers and its pictures, which are not decoded yet. `reader.py` gathers them,
`pairing.py` gives each row its video frame, and `frame_cache.py` supplies frames decoded earlier.
"""
