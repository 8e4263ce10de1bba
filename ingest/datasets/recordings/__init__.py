"""What the formats of raw recordings share: HDF5, Zarr, RLDS and MCAP.

source.py      `RecordingSource`, their base class.
layouts.py     Recognises a format from what lies at a path, without its library.
scans.py       Scans each file once, in parallel, and keeps the result in the node's cache.
scan_processes.py
               Shares a long scan with other processes.
seekable_file.py
               A stored file as a file object, for a format's library.
"""
