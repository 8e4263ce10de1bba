"""A node's cache folder: bounded in size, shared by processes and runs, and checksummed.

In come bytes or Arrow tables under a key. Out come the very same, or a miss. What is cached is
decided by the users of this package, such as the frame cache and `storage/cached_files.py`.

    paths, disks  Where the cache lies, whether that disk is suitable, and the size limits.
    node_cache    Keeps one folder of entries within its limit, by admission and eviction.
    review        Finds the entries that a node no longer reads, after its shards have changed.
    slots         The checksummed file that an entry is.
    tables        Caches of Arrow tables and indexes, in memory and on disk.
    scans         The indexes of raw recordings, one for each file.
    copies        Whole copies of remote folders.
    note          Which cache folder this is, and which shards it was last given.
    locks         Exclusion between processes, by file locks, claims and leases.
    usage         Shows and clears the cache.
"""
