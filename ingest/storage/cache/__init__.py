"""A node's cache folder: bounded in size, shared by processes and runs, and never trusted.

`places.py` says where its parts lie and how large they may be, `area.py` keeps one part within its
limit, and `slots.py` is the checksummed file that the parts consist of. What is kept in them is
decided in `samples/read/frame_cache.py` and `storage/cached_files.py`.
"""
