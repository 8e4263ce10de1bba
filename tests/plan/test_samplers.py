import pytest

from ingest.plan.work import SamplerWork
from ingest.samples.pipeline import Pipeline
from tests.support import NUMBERS, config_for


def work_of(config, count, rank=0, world_size=1):
    indices = Pipeline(config).run_sampler([7 * i % 300 for i in range(count)])
    return SamplerWork(indices, 0, rank, world_size)


@pytest.mark.parametrize(
    ("streams", "batch_size", "sizes"),
    [
        (None, 32, [32] * 16 + [64] * 8 + [128, 60]),
        (None, 48, [48, 48, 32] * 4 + [96, 32] * 4 + [128, 60]),
        (None, 256, [128] * 9 + [60]),
        (NUMBERS, 32, [128] * 9 + [60]),
    ],
)
def test_an_epoch_with_cameras_starts_with_small_blocks(marked, streams, batch_size, sizes):
    work = work_of(config_for(marked, streams, batch_size=batch_size, block_size=128), 1212)
    assert [len(spec.indices) for spec in work] == sizes
    assert work.max_blocks == len(sizes)


@pytest.mark.parametrize("count", [1, 33, 130, 1000, 3500])
def test_small_blocks_leave_each_rank_its_share(marked, count):
    for rank in range(3):
        work = work_of(config_for(marked, block_size=128), count, rank, 3)
        positions = [p for spec in work for p in range(spec.start, spec.stop)]
        assert positions == [p for start, stop in work.shard for p in range(start, stop)]
        assert [i for spec in work for i in spec.indices] == [7 * p % 300 for p in positions]
        assert len(list(work)) <= work.max_blocks
