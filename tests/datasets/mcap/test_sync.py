"""A row takes each topic's latest message, and no sample shows one that is too old."""

import json
from dataclasses import replace

import numpy as np
import pytest
from mcap.writer import Writer

import ingest
from ingest.samples.report import Report
from tests.datasets.mcap.support import (
    SKIP,
    STATE,
    TOP,
    config_of,
    counting_camera,
    counting_joints,
    opened,
    read,
)
from tests.formats import mcap
from tests.support import in_order, joined, read_marks

GRIP = {"grip": {"source": "/grip.data"}}
STEADY = mcap.times(90, 30)


def numbers(found):
    """Returns, by stream, the number of the message that each sample shows."""
    shown = {"top": read_marks(found["top"])[..., 0]} if "top" in found else {}
    shown |= {"state": found["state"][..., 0]} if "state" in found else {}
    shown |= {"grip": found["grip"]} if "grip" in found else {}
    return {name: values.astype(int).tolist() for name, values in shown.items()}


def counting_grip(stamps):
    return mcap.floats("/grip", np.arange(len(stamps))[:, None], stamps)


def without(messages, start, stop):
    return messages[:start] + messages[stop:]


@pytest.mark.parametrize("seed", range(6))
def test_rows_and_skipped_samples_equal_a_plain_reference(tmp_path, seed):
    random, fps = np.random.default_rng(seed), (10, 30, 50)[seed % 3]

    def jittered(rate):
        stamps = mcap.times(3 * rate, rate, random.uniform(0, 0.2))
        return (stamps + random.integers(0, 10**9 // rate // 2, len(stamps))).tolist()

    def delayed(messages, most_s):  # Enough to log fast topics out of order.
        delays = random.integers(0, most_s * 1e9, len(messages)).tolist()
        return [replace(m, log_time=m.stamp + d) for m, d in zip(messages, delays, strict=True)]

    made = {"top": counting_camera, "state": counting_joints, "grip": counting_grip}
    kept = {}
    for (name, make), rate in zip(made.items(), (25, 100, 12), strict=True):
        start = int(random.integers(rate, 2 * rate))
        kept[name] = without(list(enumerate(make(jittered(rate)))), start, start + rate // 4)
    topics = [delayed([m for _, m in kept[name]], 0.08) for name in ("top", "state")]
    bag = mcap.write_bag(tmp_path / "a.mcap", *topics, [m for _, m in kept["grip"]])
    offsets = {"top": [-2, 0], "state": [0], "grip": [0, 3, 6]}
    streams = {k: s | {"offsets": offsets[k]} for k, s in (TOP | STATE | GRIP).items()}
    config = config_of(bag, streams, SKIP, fps=fps, max_age_s=0.15)
    found = in_order(config, report=(report := Report()))
    stamps = [[message.stamp for _, message in messages] for messages in kept.values()]
    intervals = [int(np.median(np.diff(some))) for some in stamps]
    in_step = [any(abs(1e9 / fps / one / n - 1) <= 0.05 for n in (1, 2, 3)) for one in intervals]
    first = max(s[0] + one // 2 * on for s, one, on in zip(stamps, intervals, in_step, strict=True))
    length = opened(bag, STATE, fps=fps).episodes.length[0]

    def latest(name, row):
        time = first - (-min(max(row, 0), length - 1) * 10**9 // fps)
        number, message = [item for item in kept[name] if item[1].stamp <= time][-1]
        return number if time - message.stamp <= 150_000_000 else None

    rows = [{k: [latest(k, row + o) for o in offsets[k]] for k in kept} for row in range(length)]
    valid = [n for n, row in enumerate(rows) if not any(None in steps for steps in row.values())]
    assert length > 2.6 * fps and 0 < len(valid) < length
    assert found["frame_index"].tolist() == valid
    assert numbers(found) == {name: [rows[row][name] for row in valid] for name in kept}
    assert sum(len(skipped.positions) for skipped in report.skipped) == length - len(valid)


def test_a_message_that_is_over_a_microsecond_late_is_not_taken(tmp_path):
    late = [STEADY[0], *(stamp + 1001 for stamp in mcap.times(10, 10)[1:])]
    bag = mcap.write_bag(tmp_path / "a.mcap", counting_joints(late))
    assert numbers(read(bag, STATE, fps=10))["state"] == [0, *range(9)]


@pytest.mark.parametrize(
    "rounded", [lambda t: int(t / 1e9 * 1e9), lambda t: round(t, -3), lambda t: t // 1000 * 1000]
)
def test_steady_stamps_that_were_rounded_give_each_message_its_row(tmp_path, rounded):
    topics = counting_joints([*map(rounded, STEADY)]), counting_camera(STEADY)
    found = numbers(read(mcap.write_bag(tmp_path / "a.mcap", *topics), TOP | STATE))
    assert found["top"] == found["state"] == list(range(90))


@pytest.mark.parametrize(("rate", "jitter_s"), [(30, 2e-4), (30, 4e-3), (29.97, 1e-3), (10, 0.01)])
def test_jitter_at_the_rows_own_rate_repeats_no_message(tmp_path, rate, jitter_s):
    random = np.random.default_rng(0)
    ticks = mcap.times(90, rate) + random.uniform(0, jitter_s * 1e9, 90).astype(int)
    joints = counting_joints((ticks + random.integers(0, 10**6, 90)).tolist())
    bag = mcap.write_bag(tmp_path / "a.mcap", counting_camera(ticks.tolist()), joints)
    found = numbers(read(bag, TOP | STATE, fps=round(rate)))
    assert found["top"] == found["state"] == list(range(90))


@pytest.fixture
def paused(tmp_path):
    """A bag whose camera sends nothing after message 39 until message 50."""
    topics = without(counting_camera(STEADY), 40, 50), counting_joints(STEADY)
    return mcap.write_bag(tmp_path / "paused.mcap", *topics)


def test_by_default_a_stale_row_is_an_error_but_only_for_topics_in_use(paused):
    message = r"episode 0: at row 4\d \(1\.\d+ s\) of .*paused\.mcap, .*'/camera/top' is 0\.\d+ s"
    with pytest.raises(ingest.DataError, match=f"{message} old, and max_age_s allows 0.1 s"):
        read(paused, TOP | STATE)
    assert numbers(read(paused, STATE))["state"] == list(range(90))
    for limit in (0.4, {mcap.CAMERA: 0.4}):
        assert numbers(read(paused, TOP, max_age_s=limit))["top"][38:51] == [38, *[39] * 11, 50]
    with pytest.raises(ingest.ConfigError, match=r"max_age_s lists '/camera'.*Did you mean"):
        read(paused, TOP, max_age_s={"/camera": 1})


def test_a_loader_skips_only_those_samples_and_resumes(paused, caplog):
    config = config_of(paused, TOP | STATE, SKIP, "loader.passes=1", "loader.batch_size=8")
    loader = ingest.loader(config, format="numpy")
    batches = iter(loader)
    before = [next(batches) for _ in range(4)]
    resumed = ingest.loader(config, format="numpy")
    resumed.load_state_dict(loader.state_dict())
    rows = joined([*before, *resumed])["frame_index"].tolist()
    assert sorted(rows) == [*range(43), *range(50, 90)]
    assert "Skipping: Dataset 'paused.mcap', episode 0: at row 4" in caplog.text
    with pytest.raises(ingest.DataError, match="s old"):
        ingest.dataset(config)[45]


def test_a_resume_at_another_rate_names_the_setting(paused):
    loader = ingest.loader(config_of(paused, STATE), format="numpy")
    next(iter(loader))
    with pytest.raises(ingest.ConfigError, match="rows also depend on its fps"):
        ingest.loader(config_of(paused, STATE, fps=10)).load_state_dict(loader.state_dict())


def test_expressions_see_null_for_a_stale_value(tmp_path, caplog):
    for number, gap in enumerate([(0, 0), (40, 50)]):
        topics = counting_joints(STEADY), without(counting_grip(STEADY), *gap)
        mcap.write_bag(tmp_path / f"bags/{number}.mcap", *topics)

    def kept(where, path=tmp_path / "bags", **settings):
        caplog.clear()
        found = read(path, STATE, where=where, **settings)
        return (100 * found["episode_index"] + found["frame_index"]).tolist()

    every, stale = [*range(90), *range(100, 190)], list(range(143, 150))
    for _ in range(2):  # The second time, the results are cached.
        assert kept('"/grip.data" >= 0') == [row for row in every if row not in stale]
        assert "'/grip.data' is stale in some rows, the first in episode 1" in caplog.text
    assert kept('"/grip.data" IS NULL') == stale
    assert kept('"/grip.data" >= 0', max_age_s={"/grip": 60}) == every and not caplog.text
    with pytest.raises(ingest.ConfigError, match="null or NaN in episode 1, row 43"):
        read(tmp_path / "bags", STATE, frame_weight='1 + "/grip.data"')


def test_a_camera_lag_moves_the_samples_that_see_a_stale_row(paused):
    found = read(paused, TOP, SKIP, camera_lag={mcap.CAMERA: 2})
    assert found["frame_index"].tolist() == [*range(41), *range(48, 88)]


def test_episodes_without_a_valid_sample_count_against_the_cap(paused):
    with pytest.raises(ingest.DataError, match="over the cap"):
        read(paused, TOP, SKIP, frame_ranges={0: [[44, 48]]})


def test_statistics_leave_stale_values_out(tmp_path):
    bag = mcap.write_bag(tmp_path / "a.mcap", without(counting_joints(STEADY), 10, 70))
    with pytest.raises(ingest.DataError, match="s old"):
        ingest.stats(config_of(bag, STATE), tmp_path / "stats")
    found = ingest.stats(config_of(bag, STATE, SKIP), tmp_path / "stats")["groups"]
    expected = np.mean([*range(10), 9, 9, 9, *range(70, 90)])
    np.testing.assert_allclose(found["a.mcap"]["norm_stats"]["state"]["mean"], expected)


@pytest.mark.parametrize("lost", [(43, 44), (35, 45), (38, 54)])
def test_frames_after_a_lost_video_packet_are_not_shown(tmp_path, lost):
    topics = without(counting_camera(STEADY, "h264"), *lost), counting_joints(STEADY)
    bag = mcap.write_bag(tmp_path / "a.mcap", *topics)
    found = numbers(read(bag, TOP | STATE, SKIP, max_age_s=0.02))
    next_keyframe = -(-lost[1] // 10) * 10
    assert found["top"] == found["state"] == [*range(lost[0]), *range(next_keyframe, 90)]


@pytest.mark.parametrize(
    ("gop", "lost"),
    [(17, (34, 35)), (18, (17, 19)), (20, (39, 43)), (33, (33, 34)), (50, (49, 51))],
)
def test_a_lost_keyframe_is_noticed_though_the_frames_numbers_go_on(tmp_path, gop, lost):
    topics = without(counting_camera(STEADY, "h264", gop=gop), *lost), counting_joints(STEADY)
    bag = mcap.write_bag(tmp_path / "a.mcap", *topics)
    found = numbers(read(bag, TOP | STATE, SKIP, max_age_s=0.02))
    next_keyframe = -(-lost[1] // gop) * gop
    assert found["top"] == found["state"] == [*range(lost[0]), *range(next_keyframe, 90)]


def test_a_camera_that_pauses_just_before_a_keyframe_loses_no_frame(tmp_path):
    camera = counting_camera(without(STEADY, 18, 22), "h264")
    found = read(mcap.write_bag(tmp_path / "a.mcap", camera), TOP, SKIP, max_age_s=0.02)
    assert numbers(found)["top"] == list(range(86))


def test_video_of_which_only_keyframes_decode_does_not_pass_as_a_slow_camera(tmp_path):
    topics = counting_camera(STEADY, "h264")[::2], counting_joints(STEADY)
    found = numbers(read(mcap.write_bag(tmp_path / "a.mcap", *topics), TOP | STATE, SKIP))
    assert np.subtract(found["state"], found["top"]).max() == 5  # 2.5 intervals of its messages.


@pytest.mark.parametrize("form", ["jpeg", "rgb8"])
def test_a_camera_message_without_data_is_a_dropped_frame(tmp_path, form):
    camera = counting_camera(STEADY, form)
    for n in (0, *range(25, 65)):  # They fill the second file.
        camera[n] = replace(camera[n], fields={"data": b""})
    bag = mcap.write_rosbag2(tmp_path / "bag", camera, counting_joints(STEADY), splits=3)
    found = numbers(read(bag, TOP | STATE, SKIP, max_age_s=0.02))
    assert found["top"] == found["state"] == [*range(1, 25), *range(65, 90)]


def test_the_span_is_the_bags_and_ignores_topics_that_come_and_go(tmp_path):
    bag = mcap.write_bag(
        tmp_path / "a.mcap",
        counting_joints(STEADY),
        counting_camera(STEADY)[6:-3],
        counting_grip(STEADY)[60:70],
        mcap.text("/latched", ["robot"], [STEADY[0] - 3600 * 10**9]),
    )
    assert numbers(read(bag, STATE))["state"] == numbers(read(bag, TOP))["top"] == [*range(6, 87)]
    with pytest.raises(ingest.DataError, match=r"'/grip\.data' has had no message"):
        read(bag, GRIP, frame_ranges={0: [[0, 60]]})
    assert numbers(read(bag, GRIP, SKIP))["grip"] == [*range(60, 70), 69, 69, 69]


def restamped(messages, stamp_of):
    return [replace(m, stamp=stamp_of(n, m.stamp)) for n, m in enumerate(messages)]


@pytest.mark.parametrize(
    ("stamp_of", "warning"),
    [
        (lambda n, stamp: 0, None),
        (lambda n, stamp: stamp * (n % 2), None),
        (lambda n, stamp: stamp - mcap.START + 10**11, "on another clock"),
        (lambda n, stamp: stamp + 400_000_000, "on another clock"),
        (lambda n, stamp: stamp - 37 * 10**9, "on another clock"),
        (lambda n, stamp: stamp + 10**10 * (n > 87), "on another clock"),
        (lambda n, stamp: mcap.START, "stop or jump back"),
        (lambda n, stamp: min(stamp, STEADY[60]), "stop or jump back"),
        (lambda n, stamp: stamp - 800_000_000 * (n > 50), "stop or jump back"),
    ],
)
def test_stamps_that_cannot_be_believed_give_way_to_log_times(tmp_path, stamp_of, warning):
    topics = restamped(counting_camera(STEADY), stamp_of), counting_joints(STEADY)
    bag = mcap.write_bag(tmp_path / "a.mcap", *topics)
    assert numbers(read(bag, TOP | STATE)) == {"top": [*range(90)], "state": [*range(90)]}
    warnings = opened(bag, TOP).warnings
    assert len(warnings) == bool(warning)
    assert all(warning in text and "a.mcap, '/camera/top'" in text for text in warnings)


@pytest.mark.parametrize("speed", [1, 0.4])
def test_topics_that_share_another_clock_go_by_their_stamps(tmp_path, speed):
    def simulated(messages, delay):  # A simulator's clock starts near 0, and may run slowly.
        return [
            replace(
                m,
                stamp=m.stamp - mcap.START + 5,
                log_time=mcap.START + round((m.stamp - mcap.START) / speed) + delay,
            )
            for m in messages
        ]

    topics = [(counting_camera, 2 * 10**8), (counting_joints, 0), (counting_grip, 0)]
    bag = mcap.write_bag(tmp_path / "a.mcap", *(simulated(f(STEADY), d) for f, d in topics))
    found = numbers(read(bag, TOP | STATE | GRIP))
    assert found["top"] == found["state"] == found["grip"] == list(range(90))
    (warning,) = opened(bag, TOP).warnings
    assert "'/grip' goes by log time, which is translated to the clock of '/joint" in warning


@pytest.mark.parametrize("unit", [1, 10**3, 10**9])
def test_a_stamp_may_be_a_bare_number(tmp_path, unit):
    with open(path := tmp_path / "a.mcap", "wb") as file:
        (writer := Writer(file)).start()
        for topic, delay in (("/grip", 200_000_000), ("/arm", 0)):
            channel = writer.register_channel(topic, "json", 0)
            for number, stamp in enumerate(mcap.times(20, 10, 0.01 * (not delay))):
                data = json.dumps({"timestamp": stamp / unit, "data": number}).encode()
                writer.add_message(channel, stamp + delay, data, 0)
        writer.finish()
    assert numbers(read(path, GRIP, fps=10))["grip"] == list(range(20))
    assert read(path, {"/arm.data": {}}, fps=10)["/arm.data"][0] == 0  # By log time, it is 1.


@pytest.mark.parametrize(
    "stamp_of", [lambda n, t: t - 3 * 10**9, lambda n, t: t - mcap.START + 1, lambda *_: mcap.START]
)
def test_a_second_publisher_on_another_clock_puts_its_topic_on_log_time(tmp_path, stamp_of):
    hand = restamped(counting_joints(STEADY, names=("hand",))[::3], stamp_of)
    bag = mcap.write_bag(tmp_path / "a.mcap", counting_joints(STEADY, names=("arm",)), hand)
    assert read(bag, STATE)["state"].tolist() == [[n, n // 3 * 3] for n in range(90)]
    assert "goes by log time" in opened(bag, STATE).warnings[0]


@pytest.mark.parametrize("age_s", [5, 10**9])
def test_frames_that_lay_in_a_cameras_buffer_do_not_start_the_rows(tmp_path, age_s):
    camera = restamped(counting_camera(STEADY), lambda n, t: t - age_s * 10**9 * (n < 3))
    bag = mcap.write_bag(tmp_path / "a.mcap", camera, counting_joints(STEADY))
    found = numbers(read(bag, TOP | STATE, SKIP))
    assert found["top"] == found["state"] == list(range(3, 90))
    assert numbers(read(bag, STATE))["state"] == list(range(90))


def test_a_converters_log_times_are_ignored(tmp_path):
    listed = [*counting_camera(STEADY), *counting_joints(STEADY)]
    logged = [replace(m, log_time=2 * mcap.START + n * 10**5) for n, m in enumerate(listed)]
    found = numbers(read(mcap.write_bag(tmp_path / "a.mcap", logged), TOP | STATE))
    assert found["top"] == found["state"] == list(range(90))


def test_a_long_delay_is_believed_with_a_warning_unless_the_topic_is_listed(tmp_path):
    topics = mcap.shifted(counting_camera(STEADY), log_s=0.5), counting_joints(STEADY)
    bag = mcap.write_bag(tmp_path / "a.mcap", *topics)
    assert "0.5 s earlier than its log times" in opened(bag, TOP).warnings[0]
    for log_time, lag in (([], 0), ([mcap.CAMERA], 15)):
        found = numbers(read(bag, TOP | STATE, format_args={"log_time": log_time}))
        assert set(np.subtract(found["state"], found["top"])) == {lag}
