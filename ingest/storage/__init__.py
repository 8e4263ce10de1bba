"""Reads bytes from disks, S3, Google Cloud Storage and the Hugging Face Hub, and caches them.

In come a folder or URL, its `storage_options` and a file's name. Out come byte ranges, or an error
that says whether a retry can help. This package knows neither datasets nor video.

    files            `Store`, a folder, and `File`, which is read by byte range.
    filesystems      The pyarrow filesystem for a URL scheme.
    hub, hub_files   `hf://` paths and commits, and reads within the Hub's rate limits.
    cached_files     Remote files, read through the node's cache.
    pinned_versions  Detects a file that is replaced during a run.
    once_per_node    Lets one rank of a node read metadata for all of them.
    read_ahead       A buffered file object for parsers.
    atomic, retries  The atomic write, and the retry policy.
    cache/           The node's cache folder.
"""
