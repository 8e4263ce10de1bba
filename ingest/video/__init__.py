"""Indexes video files, and decodes chosen frames of them. It knows nothing of datasets.

In come a `File` and frame numbers. Out come `Clip`s of compressed packets, read by byte range, and
from those the decoded frames, or an error if they may be damaged.

    containers  Picks the indexer for a file: `mp4`, or `demux` after `framing`'s checks.
    track       The index of packets, and a file together with its index.
    clips       Reads the packets that some frames need.
    bitstream   Parses what packets say about their frames and the codec's setup.
    h264        Parses the headers by which a stream without a container is indexed.
    packets     Decodes clips, and detects damage.
    decoder     The interface of `pyav_decoder` and `torchcodec_decoder`.
"""
