"""MCAP bags in ROS 2's, protobuf's or JSON's encoding, read without ROS. A bag is an episode.

    source.py    `McapSource`.
    listing.py   Opens every bag. `folders.py` says which files make up each.
    survey.py    The features that the bags have between them, and their facts.
    rows.py      A bag's numbers and text by row, and its stale rows.
    cameras.py   Its pictures by row. `images.py` converts them, and `video.py` makes clips.
    bag.py       Its scans joined: the messages of each feature, which `features.py` names.
    clocks.py    Which stamps are believed, and the span that the rows cover.
    scan.py      Reads a file once, and keeps its times, its numbers and where its pictures lie.
    messages.py  Decodes messages, and collects their fields.
    records.py   The container: records, chunks and checksums.

The rule that pairs messages with rows is in `datasets/sync.py`, since serving runs it too.
"""
