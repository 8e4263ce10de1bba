"""The first stage of a block, which does its reading.

In: the samples that the plan chose. Out: an `EpisodeSlice` for each of their episodes, with its
windows of numbers and its pictures, which are not decoded yet.

    reader       Gathers the slices.
    episode      Reads and checks an episode, and finds the rows of a window.
    pairing      Gives each row its video frame.
    frame_cache  Supplies frames that were decoded earlier.
    misses       Reads the pictures of the other frames, and of the rest of their GOPs.
    tasks        Holds those pictures, with where each frame goes.
"""
