"""Recordings as arrays, and the faults to plant in them."""

import numpy as np
from scipy.ndimage import gaussian_filter, gaussian_filter1d, map_coordinates

import ingest
from tests.support import TOP, config_for

STATE, WRIST = "observation.state", "observation.images.wrist"
# Each real dataset's rate, its settings, and the stored keys of its cameras.
REAL = {
    "g1": (30, {}, {TOP: "observation.images.cam_high"}),
    "piper": (15, {}, {TOP: TOP, WRIST: WRIST}),
    "cr5": (10, {"align": "row", "tolerance_s": 0.11}, {TOP: TOP}),
    "gr1": (20, {"align": "row"}, {TOP: "observation.images.ego_view"}),
}


def real_episodes(data, name, size=(96, 128)):
    _, settings, cameras = REAL[name]
    streams = {k: {"source": v, "size": size, "fit": "stretch"} for k, v in cameras.items()}
    config = config_for({"path": data / name} | settings, streams | {STATE: {}}, frame_cache_gb=0)
    samples = ingest.dataset(config)
    rows = samples.__getitems__(range(len(samples)))
    columns = {key: np.stack([row[key].transpose(1, 2, 0) for row in rows]) for key in cameras}
    columns[STATE] = np.stack([row[STATE] for row in rows])
    index = np.array([row["episode_index"] for row in rows])
    return [{key: values[index == e] for key, values in columns.items()} for e in np.unique(index)]


def drawn_episode(seed, length=160, state=None):
    """A dot on a table as seen from above, and the table as seen from the dot."""
    random = np.random.default_rng(seed)
    if state is None:
        state = gaussian_filter1d(random.normal(size=(length + 40, 4)), 3, axis=0)[20:-20] * 3
    table = gaussian_filter(np.random.default_rng(0).normal(size=(160, 160)), 2) * 250 + 120
    y, x = np.mgrid[:48, :64]
    across, down = state[:, :2].T[..., None, None] * 8
    dot = np.clip(5 - np.hypot(x - 32 - across, y - 24 - down), 0, 1)
    views = {
        TOP: table[:48, :64] / 2 * (1 - dot) + 250 * dot,
        WRIST: map_coordinates(table, np.stack([y + 50 + down, x + 50 + across]), order=1),
    }
    frames = {k: v.clip(0, 255).astype(np.uint8)[..., None].repeat(3, 3) for k, v in views.items()}
    return frames | {STATE: state.astype(np.float32)}


def late(episode, lag, key=TOP):
    """`lag` is a number of frames, or one for each row."""
    rows = np.arange(len(episode[key]))
    return episode | {key: episode[key][np.clip(rows - lag, 0, rows[-1])]}


def frozen(episode, start, stop, key=TOP):
    rows = np.arange(len(episode[key]))
    rows[start:stop] = start
    return episode | {key: episode[key][rows]}


def swapped(episode):
    return episode | {TOP: episode[WRIST], WRIST: episode[TOP]}


def with_joints_of(episode, other):
    count = min(len(episode[STATE]), len(other[STATE]))
    return {key: values[:count] for key, values in (episode | {STATE: other[STATE]}).items()}


def findings(dataset):
    """Returns the warnings about single episodes."""
    return [(w.episode, w.kind) for w in dataset.warnings if w.episode is not None]
