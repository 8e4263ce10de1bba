"""Cuts a dataset into the shares that one-off jobs hand to their tasks."""

import numpy as np

from ingest.catalog import Member


def episode_shares(member: Member, most_frames: int) -> list[list[int]]:
    """The selected episodes' rows, in order. A small dataset still makes several shares."""
    rows = member.selection.rows
    lengths = member.episodes.length[rows]
    target = min(most_frames, max(int(lengths.sum()) // 8, 500))
    share = (np.cumsum(lengths) - lengths) // target
    return [
        part.tolist() for part in np.split(rows, np.flatnonzero(np.diff(share)) + 1) if len(part)
    ]


def frames_in(member: Member, rows: list[int]) -> int:
    return int(member.episodes.length[rows].sum())
