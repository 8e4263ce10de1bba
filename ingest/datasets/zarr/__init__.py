"""Replay buffers in Zarr, version 2 or 3, as Diffusion Policy and UMI write them.

Each array below data/ has all episodes end to end, and meta/episode_ends has their running totals.

    members.py   The files of a buffer, and how they are read from a folder.
    symlinks.py  Refuses a file that lies outside that folder.
    archive.py   How they are read from a zip file.
    metadata.py  Parses an array's metadata.
    arrays.py    Locates an array's chunks.
    gaps.py      Finds the chunks that are not stored, and tells which may have been left out.
    buffer.py    Finds a buffer's arrays and episodes.
    videos.py    The MP4 files that a real robot's recorder keeps beside the buffer.
    source.py    `ZarrSource`.
"""
