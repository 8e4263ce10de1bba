"""A format needs only the abstract methods of `DatasetSource`, and nothing of LeRobot's."""

import numpy as np
import pyarrow as pa
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.catalog.probe import probe_gops
from ingest.datasets.episodes import Listing, columns_of, facts_table
from ingest.datasets.info import parse_info
from ingest.datasets.tasks import TaskTable
from tests.support import TOP, assert_shows_its_row, config_for, in_order, marked_frames

ENTRIES = [{"episode_index": 2 * n, "length": 5 + n, "tasks": ["push"]} for n in range(3)]


class Chunked(ingest.DatasetSource):
    def __init__(self, store, config, chunk):
        features = {TOP: {"dtype": "image", "shape": [32, 96, 3]}, "step": {"dtype": "int64"}}
        super().__init__(store, config, parse_info({"fps": 10, "features": features}, {}, "x", "x"))
        self._chunk = chunk

    def read_metadata(self, cameras):
        self.episodes = Listing({"entries": columns_of(ENTRIES)}).to_table()
        self.task_table = TaskTable("tasks", {0: ("push",)}, None, True)

    def episode_facts(self):
        return facts_table(ENTRIES)

    def columns(self, files, episode_slot):
        return "memory", ["step"]

    def rows(self, files, episode_slot, columns):
        return pa.table({"step": np.arange(self.episodes.length[episode_slot])}).select(columns)

    def pictures(self, files, episode_slot, camera, frames):
        assert (np.diff(frames) > 0).all()
        return list(marked_frames(self.episodes.index[episode_slot], frames[-1] + 1)[frames])

    def rows_version(self, files, episode_slot):
        return "1"

    def probe_gop(self, episode_slot, camera):
        return self._chunk


def test_a_minimal_source_streams_with_rules_and_passes_the_check(tmp_path):
    dataset = {"path": tmp_path, "format": f"{__name__}:Chunked", "format_args": {"chunk": 4}}
    streams = {TOP: {}, "past": {"source": TOP, "offsets": [0, -1, -1]}, "step": {}}
    config = config_for(dataset | {"where": "episodes.length > 5 AND step > 0"}, streams)
    for _ in range(2):
        found = in_order(config, reuses_cache=True)
        assert found["step"].tolist() == [*range(1, 6), *range(1, 7)]
        assert_shows_its_row(found)
    assert probe_gops(open_catalog(config)) == [4]
    assert ingest.check(config_for(dataset, {TOP: {}})).usable


class Incomplete(Chunked):
    def pictures(self, *args):
        return super().pictures(*args)[:-1]


def test_a_missing_picture_is_never_delivered_as_a_black_one(tmp_path):
    dataset = {"path": tmp_path, "format": f"{__name__}:Incomplete", "format_args": {"chunk": 1}}
    with pytest.raises(
        ingest.DataError, match=f"episode 0: its source gave 4 of 5 frames of '{TOP}'"
    ):
        in_order(config_for(dataset))
