"""What HDF5 and Zarr share: arrays that are stored in chunks, with a row for each step.

A format only says where each chunk lies and how it is packed. Neither format's library bounds what
a chunk unpacks to or reports a missing one, and both take longer to find a frame than to read it.

    array.py     Reads rows of an array, by byte range.
    codecs.py    Unpacks a chunk, into no more memory than its array declares.
    features.py  Tells cameras, numbers and text apart.
    frames.py    Turns a camera's rows into pictures, when they are due to be drawn.
    tasks.py     Finds an episode's instructions.
    source.py    `ArraySource`, the base class of both sources.
"""
