"""`prepare` as the converter from HDF5, Zarr, RLDS and MCAP to LeRobot."""

import json
from functools import partial

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.jobs.prepare.config import KEPT_SETTINGS
from tests.formats import hdf5, mcap, rlds, zarr
from tests.jobs.support import config_for
from tests.jobs.test_prepare import assert_same_samples, psnr
from tests.support import (
    assert_shows_its_row,
    command_here,
    data_file,
    episode_table,
    in_order,
    marked_frames,
    read_marks,
)

LENGTHS = [5, 7, 6]
STATE, TOP = "observation.state", "observation.images.top"
ALOHA_TOP = "observations/images/top"
ALOHA = {"top": {"source": ALOHA_TOP}, "state": {"source": "observations/qpos"}}
ALOHA["actions"] = {"source": "action", "horizon": 3}
WRITERS = {
    "aloha": (hdf5.write_aloha, {"fps": 50}, "top"),
    "demo.hdf5": (hdf5.write_robomimic, {}, "agentview_image"),
    "replay.zarr": (zarr.write_diffusion_policy, {"fps": 10}, "img"),
    "rlds": (rlds.write_marked_rlds, {"fps": 5}, "image_0"),
    "h264": (partial(mcap.write_bags, form="h264", gop=3), {"fps": 30}, "top"),
    "bags": (mcap.write_bags, {"fps": 30}, "top"),
}


def features_of(report):
    with open(f"{report['datasets'][0]['path']}/meta/info.json") as file:
        return json.load(file)["features"]


def tinted(episode, length, camera):
    return marked_frames(episode, length, camera) // np.uint8([1, 2, 4])


@pytest.fixture
def aloha(tmp_path):
    return {"path": hdf5.write_aloha(tmp_path / "aloha", LENGTHS, frames=tinted), "fps": 50}


@pytest.mark.parametrize("name", WRITERS)
def test_a_whole_recording_gets_lerobots_keys(tmp_path, name):
    write, settings, camera = WRITERS[name]
    config = config_for({"path": write(tmp_path / name, LENGTHS), **settings})
    report = ingest.prepare(config, out := tmp_path / "out")
    assert_same_samples(config, report)
    assert report["datasets"][0]["path"] == str(out / name.partition(".")[0])
    assert not any("/" in key for key in features_of(report))
    found = in_order(config_for(report["datasets"][0]["path"]))
    places = [[episode, frame] for episode, n in enumerate(LENGTHS) for frame in range(n)]
    assert found[STATE][:, :2].tolist() == found["action"][:, :2].tolist() == places
    assert read_marks(found[f"observation.images.{camera}"])[:, 1::-1].tolist() == places
    (entry,) = ingest.load_config(report["config"]).mixture.datasets
    assert entry.model_fields_set <= {"path", "name", "sources", "max_age_s"}
    assert ingest.prepare(config, out)["parts_written"] == 0


def test_the_command_takes_a_rate_and_a_task(aloha, tmp_path):
    arguments = "prepare", aloha["path"], "--out", tmp_path / "out", "--task", "fold: it #1"
    with pytest.raises(ingest.ConfigError, match=r"usually 50\. --fps sets it"):
        command_here(*arguments)
    text = command_here(*arguments, "--fps", 50).stdout
    assert f"{STATE}: from observations/qpos" in text and f"{TOP}: from {ALOHA_TOP}, PSNR" in text
    described = ingest.describe(tmp_path / "out/aloha")
    assert (described["fps"], described["tasks"]) == (50, ["fold: it #1"])
    with pytest.raises(ingest.ConfigError, match="other data or settings"):
        command_here(*arguments, "--fps", 25)


def test_one_file_is_converted_on_object_storage_and_resumed(s3):
    hdf5.write_robomimic(s3.root / "convert/lift.hdf5", LENGTHS)
    config = config_for("s3://convert/lift.hdf5").replace({"mixture.storage_options": s3.options()})
    assert ingest.prepare(config, "s3://convert/out")["parts_written"] == 1
    assert ingest.prepare(config, "s3://convert/out")["parts_kept"] == 1
    assert_shows_its_row(
        in_order(config_for(s3.root / "convert/out/lift")), "observation.images.agentview_image"
    )


def test_listed_streams_are_joined_and_keep_their_names_rules_and_split(tmp_path):
    joints = {"key": "/joint_states.position", "indices": [2, 0]}
    streams = {
        "wrist": {"source": mcap.CAMERA, "size": [16, 48], "history": 2},
        "state": {"source": [joints, "/joint_commands.position"]},
        "actions": {"source": {"key": "/joint_commands.position", "indices": [1]}, "horizon": 2},
        "joints": {"source": joints},
        "observation.leader": {"source": "/joint_commands.position"},
        "observation.images.front.rgb": {"source": mcap.CAMERA},
    }
    entry = {"path": mcap.write_bags(tmp_path / "bags", LENGTHS), "fps": 30}
    entry |= {"where": "frame_index <> 2", "frame_weight": "1 + episode_index", "drop_first": 1}
    config = config_for(entry, streams, "mixture.validation_fraction=0.3")
    report = ingest.prepare(config, tmp_path / "out")
    assert_same_samples(config, report)
    features, names = features_of(report), list(mcap.JOINTS)
    assert features[STATE]["names"] == [names[2], names[0], *names]
    assert features["action"]["names"] == names[1:2]
    assert features["observation.leader"]["names"] == names
    assert features["observation.images.front.rgb"]["shape"] == [32, 96, 3]
    assert features["observation.images.wrist"]["shape"] == [16, 48, 3]
    prepared = ingest.load_config(report["config"])
    before, after = (in_order(c, split="validation")["state"] for c in (config, prepared))
    np.testing.assert_array_equal(after, before)
    np.testing.assert_allclose(*(ingest.dataset(c).frame_weights() for c in (config, prepared)))


def test_full_size_keeps_the_pixels_and_the_streams_size(aloha, tmp_path):
    config = config_for(aloha, ALOHA | {"top": {"source": ALOHA_TOP, "size": [20, 20]}})
    report = ingest.prepare(config, tmp_path / "out", full_size=True)
    assert features_of(report)[TOP]["shape"] == [32, 96, 3]
    assert_same_samples(config, report)


def test_pictures_are_corrected_once_and_served_from_the_robots_frames(aloha, tmp_path, caplog):
    aloha["pictures"] = {ALOHA_TOP: {"channels": "bgr", "rotate": 90, "flip": "vertical"}}
    config = config_for(aloha, ALOHA | {"top": {"source": ALOHA_TOP, "size": [48, 48]}})
    seen = tinted(0, 5, 0)[3, ..., ::-1]
    for out in ("once", "twice"):
        report = ingest.prepare(config, tmp_path / out, full_size=True)
        assert_same_samples(config, report)
        config = ingest.load_config(report["config"])
        served = ingest.Preprocessor(config).observation({"top": seen, "state": np.zeros(14)})
        assert psnr(np.asarray(served["top"]), in_order(config)["top"][3]) > 37
    assert "has rotated" not in caplog.text
    stored = ingest.dataset(report["datasets"][0]["path"])[3][TOP]
    assert psnr(np.asarray(stored).transpose(1, 2, 0), np.rot90(seen, -1)[::-1]) > 37
    assert (
        f'pictures: {{"{TOP}": {{"rotate": 90, "flip": "vertical", "applied": true}}}}'
        in caplog.text
    )
    aloha["pictures"][ALOHA_TOP].pop("channels")
    with pytest.raises(ingest.ConfigError, match="other data or settings"):
        ingest.prepare(config_for(aloha, ALOHA), tmp_path / "once", full_size=True)


def test_depth_is_copied_exactly(aloha, tmp_path):
    for episode, length in enumerate(LENGTHS):
        with h5py.File(aloha["path"] / f"episode_{episode}.hdf5", "a") as file:
            file["observations/depth/top"] = hdf5.marked_depth(episode, length)
    config = config_for(aloha | {"pictures": {"observations/depth/top": {"rotate": 270}}})
    report = ingest.prepare(config, tmp_path / "out")
    assert_same_samples(config, report)
    assert features_of(report)["observation.images.depth_top"]["shape"] == [32, 96, 1]


def test_facts_stay_with_their_episodes(tmp_path):
    path = hdf5.write_isaac_lab(tmp_path / "stack.hdf5", LENGTHS)
    ingest.prepare(config_for({"path": path, "exclude_episodes": [0]}), tmp_path / "out")
    assert pq.read_table(episode_table(tmp_path / "out/stack"))["success"].to_pylist() == [
        False,
        True,
    ]
    found = in_order(config_for({"path": tmp_path / "out/stack", "where": "success"}))
    assert found["action"][:, 0].tolist() == [2] * 6


def test_statistics_of_the_recording_fit_its_copy(aloha, tmp_path):
    streams = {"state": ALOHA["state"] | {"normalize": "zscore"}}
    config = config_for(aloha, streams, f"sample.norm_stats={tmp_path / 'stats'}")
    ingest.stats(config)
    assert_same_samples(config, report := ingest.prepare(config, tmp_path / "out"))
    other = {"mixture.datasets.0.sources.state": {"key": STATE, "indices": [*range(14)][::-1]}}
    with pytest.raises(ingest.ConfigError, match="with the source observations/qpos"):
        in_order(ingest.load_config(report["config"]).replace(other))


def test_an_optional_stream_stays_absent_under_the_new_keys(aloha, marked, tmp_path):
    streams = {STATE: {"optional": True}, "proprio": {"source": "action", "pad_to": 14}}
    config = config_for([aloha, {"path": marked, "episodes": [0]}], streams)
    assert_same_samples(config, ingest.prepare(config, tmp_path / "out"))


@pytest.mark.parametrize(("topic", "key"), [(0, TOP), (1, STATE)])
def test_stale_rows_are_refused_or_stay_faults(tmp_path, topic, key):
    topics = mcap.marked_topics(0, 30)
    del topics[topic][10:16]
    entry = {"path": mcap.write_bag(tmp_path / "gap.mcap", *topics), "fps": 30, "max_age_s": 0.05}
    streams = {"top": {"source": mcap.CAMERA, "history": 2}}
    streams["state"] = {"source": "/joint_states.position", "horizon": 3}
    with pytest.raises(ingest.DataError, match="max_age_s"):
        ingest.prepare(config_for(entry, streams), tmp_path / "out")
    assert not (tmp_path / "out").exists()

    config = config_for(entry, streams, "mixture.on_error=skip")
    for out in ("once", "twice"):
        report = ingest.prepare(config, tmp_path / out)
        assert_same_samples(config, report)
        config = ingest.load_config(report["config"])
        assert len(in_order(config)["state"]) == (24, 23)[topic]
        assert config.mixture.datasets[0].max_age_s == {STATE: 0.05, TOP: 0.05}
    assert report["datasets"][0]["stale_rows"] == 5
    marks = pq.read_table(data_file(tmp_path / "twice" / "gap.mcap"))[f"stale.{key}"]
    assert np.flatnonzero(marks).tolist() == [*range(11, 16)]
    with pytest.raises(ingest.DataError, match=f"'{key}' is stale in row 1[1-5]"):
        in_order(config_for(tmp_path / "once/gap"))


@pytest.mark.parametrize(("source", "lead"), [(mcap.STATE, 2), (mcap.ACTION, 0)])
def test_an_action_that_is_a_later_state_is_stored_as_that(tmp_path, source, lead):
    topics = mcap.marked_topics(0, 12)
    del topics[1][5:7], topics[2][5:7]
    entry = {"path": mcap.write_bag(tmp_path / "gap.mcap", *topics), "fps": 30, "max_age_s": 0.05}
    streams = {"state": {"source": mcap.STATE}, "actions": {"source": source, "offsets": [2, 3]}}
    config = config_for(entry, streams, "mixture.on_error=skip")
    assert_same_samples(config, ingest.prepare(config, tmp_path / "out"))
    stored, frames = pq.read_table(data_file(tmp_path / "out/gap")), [*range(5), 4, 4]
    frames += [*range(7, 12), 11, 11]
    assert [row[1] for row in stored["action"].to_pylist()] == frames[lead : lead + 12]
    assert np.flatnonzero(stored["stale.action"]).tolist() == [6 - lead]


@pytest.mark.parametrize(
    "again", [{}, {"rotate": 90}, {"flip": "vertical"}, {"rotate": 270, "flip": "horizontal"}]
)
def test_a_copy_of_a_turned_copy_knows_the_way_from_the_robots_frames(aloha, tmp_path, again):
    aloha["pictures"] = {ALOHA_TOP: {"rotate": 180, "flip": "vertical"}}
    ingest.prepare(config_for(aloha, ALOHA), tmp_path / "once")
    entry = {"path": tmp_path / "once/aloha", "pictures": {TOP: again} if again else {}}
    report = ingest.prepare(config_for(entry, {TOP: {}}), tmp_path / "twice")
    config = ingest.load_config(report["config"])
    served = ingest.Preprocessor(config).observation({TOP: tinted(0, 5, 0)[3]})
    assert psnr(np.asarray(served[TOP]), in_order(config)[TOP][3]) > 33


def test_frames_of_another_shape_are_not_cut_off(tmp_path):
    def frames(episode, length, camera):
        pixels = np.full((length, 32, 32 if episode == 1 else 96, 3), 200, np.uint8)
        pixels[0] = 0  # As from a camera that is starting.
        return pixels

    path = hdf5.write_aloha(tmp_path / "aloha", LENGTHS, jpeg="variable", frames=frames)
    top = {"source": ALOHA_TOP, "size": [32, 32]}
    with pytest.raises(ingest.DataError, match=r"episode 1: .* give 'top' the fit crop"):
        ingest.prepare(config_for({"path": path, "fps": 50}, {"top": top}), tmp_path / "padded")
    config = config_for({"path": path, "fps": 50}, {"top": top | {"fit": "crop"}})
    assert_same_samples(config, ingest.prepare(config, tmp_path / "cropped"))


def test_a_nan_that_no_sample_sees_is_copied_with_a_warning(aloha, tmp_path, caplog):
    with h5py.File(aloha["path"] / "episode_1.hdf5", "a") as file:
        file["action"][0, 3] = np.nan
    config = config_for(aloha | {"drop_first": 1}, ALOHA)
    assert_same_samples(config, ingest.prepare(config, tmp_path / "out"))
    assert "'aloha' has a NaN or an infinity in action, and so do its statistics" in caplog.text


def test_pictures_that_the_files_call_upside_down_get_a_warning(tmp_path, caplog):
    path = hdf5.write_libero(tmp_path / "libero", {"pick it": [3]})
    ingest.prepare(
        config_for({"path": path, "pictures": {"obs/agentview_rgb": {}}}), tmp_path / "a"
    )
    assert "seems to need" not in caplog.text
    ingest.prepare(config_for(path), tmp_path / "b")
    assert "'obs/agentview_rgb' seems to need {flip: vertical} in pictures" in caplog.text


def test_a_fact_keeps_its_value_if_lerobot_uses_its_name(aloha, tmp_path):
    with h5py.File(aloha["path"] / "episode_1.hdf5", "a") as file:
        file.attrs["tasks"] = "fold, stack"
    ingest.prepare(config_for(aloha, ALOHA), tmp_path / "out")
    facts = pq.read_table(episode_table(tmp_path / "out/aloha"))
    assert facts["source.tasks"].to_pylist() == [None, "fold, stack", None]


@pytest.mark.parametrize("name", ["out", "out/aloha"])
def test_a_file_in_the_way_is_named(aloha, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("notes")
    with pytest.raises(ingest.ConfigError, match=f"{name} is a file"):
        ingest.prepare(config_for(aloha), tmp_path / "out")


def test_every_setting_is_kept_translated_or_known_to_be_spent():
    translated = "path name rename sources pixels pictures max_age_s camera_lag frame_ranges "
    translated += "validation_episodes tables frame_weight where drop_idle"
    spent = "format format_args fps task episodes exclude_episodes grew_at tactile tolerance_s "
    spent += "skip_timestamp_check align video_clock task_from skip_unfinished_files commit "
    listed = {*KEPT_SETTINGS, *translated.split(), *spent.split(), "storage_options"}
    assert listed == set(ingest.DatasetConfig.model_fields)
