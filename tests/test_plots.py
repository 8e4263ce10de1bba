import ingest
from tests.jobs.support import config_for
from tests.support import NUMBERS, TOP, samples


def test_captions_name_the_dataset_and_the_task(marked):
    entries = [{"path": marked, "name": name} for name in ("left", "right")]
    config = config_for(entries, NUMBERS | {TOP: {}})
    batch = samples(config, 6)
    for plot, stream in ((ingest.plots.images, TOP), (ingest.plots.chunks, "actions")):
        named, numbered = plot(batch, stream, 6, config=config), plot(batch, stream, 6)
        for at, number in enumerate(batch["dataset_index"]):
            place = f"episode {batch['episode_index'][at]}, frame {batch['frame_index'][at]}"
            rest = [place, batch["task"][at]]
            assert named.axes[at].get_title().splitlines() == [entries[number]["name"], *rest]
            assert numbered.axes[at].get_title().splitlines() == [f"dataset {number}", *rest]


def test_frames_have_their_stored_size_and_exact_timestamps_look_flat(marked):
    config = config_for(marked, {TOP: {"size": [8, 8]}})
    assert ingest.plots.frames(config).axes[0].images[0].get_array().shape == (32, 96, 3)
    assert [axes.get_ylim() for axes in ingest.plots.timestamps(marked).axes] == [(-1, 1)] * 2
