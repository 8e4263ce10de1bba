import pyarrow.parquet as pq

from ingest.catalog import open_catalog
from tests.support import NUMBERS, config_for, data_file, edit_json

LENGTHS = [40, 60, 35, 50]


def config_with(root, streams=NUMBERS, *overrides, **settings):
    return config_for({"path": root} | settings, streams, *overrides)


def kept(root, **settings):
    """The selected frames, each as (episode, row)."""
    (dataset,) = open_catalog(config_with(root, **settings)).datasets
    slots, rows = dataset.selection.frame_indices()
    return list(zip(dataset.episodes.index[slots].tolist(), rows.tolist(), strict=True))


def frames_where(is_kept):
    return [(e, row) for e, count in enumerate(LENGTHS) for row in range(count) if is_kept(e, row)]


def pairs(found):
    return list(zip(found["episode_index"].tolist(), found["frame_index"].tolist(), strict=True))


def add_column(root, key, values, dtype):
    """For a dataset of one data file."""
    pq.write_table(pq.read_table(data_file(root)).append_column(key, values), data_file(root))
    feature = {"dtype": dtype, "shape": [1], "names": None}
    edit_json(root / "meta/info.json", lambda info: info["features"].update({key: feature}))
