"""What the adapters share, tested without a trainer and without Ray."""

import functools
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch

import ingest
from ingest.delivery.collate import make_collate
from ingest.trainers import settings
from ingest.trainers.batches import SampleMapper, TrainerLoader, unpack
from ingest.trainers.distributed import equal_shard
from ingest.trainers.launcher import import_seam, require_names
from ingest.trainers.options import Options, split_flags
from ingest.trainers.verify import SampleCheck, run_checks
from tests.support import (
    NUMBERS,
    TOP,
    LocalBlocks,
    config_for,
    data_file,
    edit_column,
    joined,
    saved,
    with_entry,
)


def mapped(config, function):
    def start(pipeline, *arguments, **options):
        return LocalBlocks(pipeline.with_map_sample(function), *arguments, **options)

    return ingest.Loader(config, 0, 1, None, "train", make_collate("torch", None), start)


def test_our_flags_are_taken_out():
    flags = ["--a=1", "--ingest.verify", "3", "b", "--ingest.loader.seed=1", "--ingest.config=/m"]
    assert split_flags(flags) == (Options("/m", 3, ("loader.seed=1",)), ["--a=1", "b"])
    for wrong in (["--ingest.verify=x"], ["--ingest.verify=0"], ["--ingest.config", "--steps=3"]):
        with pytest.raises(ingest.ConfigError, match=r"--ingest\."):
            split_flags(wrong)


def test_a_checkpoint_keeps_the_flags_but_no_secret(tmp_path):
    overrides = "loader.seed=1", "mixture.storage_options.secret_key=m4rk"
    Options("/m", overrides=overrides).save({"done": 1}, file := tmp_path / "state.json")
    assert "m4rk" not in file.read_text()
    resumed = Options(overrides=("loader.seed=2",)).resumed(file)
    assert resumed == Options("/m", 0, ("loader.seed=1", "loader.seed=2"), {"done": 1})
    file.write_text("{")
    with pytest.raises(ingest.ConfigError, match="fresh order"):
        Options().resumed(file)


def test_a_seam_that_has_moved_is_refused(monkeypatch):
    module = types.ModuleType("a_trainer")
    module.make = lambda cfg, new: None
    monkeypatch.setitem(sys.modules, "a_trainer", module)
    assert import_seam("a_trainer", {"make": ["cfg", "new"]}, "release 1") is module
    for refused in (
        functools.partial(import_seam, "a_trainer", {"make": ["cfg"]}),
        functools.partial(import_seam, "a_trainer", {"Gone.make": []}),
        functools.partial(import_seam, "no_such_trainer", {}),
        functools.partial(require_names, module.make, ["make_loader"]),
    ):
        with pytest.raises(ingest.SetupError, match="release 1"):
            refused("release 1")


def test_the_trainer_sets_windows_and_the_user_the_rest(marked, tmp_path):
    streams = {"action": {"pad_to": 8}, "unused": {"source": TOP}}
    file = saved(
        config_for({"path": marked, "sources": {"unused": TOP}}, streams, seed=5), tmp_path
    )
    options = Options(str(file), overrides=(f"sample.streams.{TOP}.size=[8,8]",))
    base = settings.base_config(options, None, batch_size=4, seed=9)
    config = settings.with_streams(base, {"action": range(3), TOP: None}, options)
    shapes = ingest.describe(config)["shapes"]
    assert (shapes["action"], shapes[TOP], "unused" in shapes) == ((3, 8), (3, 8, 8), False)
    assert (config.loader.batch_size, config.loader.seed) == (4, 5)


@pytest.mark.parametrize(("given", "window"), [("horizon: 3", [0, 2, 4]), ("history: 2", [-2, 0])])
def test_a_stride_may_repeat_the_trainers_window(marked, given, window):
    options = Options(overrides=(f"sample.streams.action={{{given}, stride: 2}}",))
    base = settings.base_config(options, {"datasets": [{"path": str(marked)}]}, 4, 0)
    config = settings.with_streams(base, {"action": window}, options)
    assert config.sample.streams["action"].window == tuple(window)
    without = settings.without_windows(ingest.parse_config(base, options.overrides))
    assert without.sample.streams["action"].window is None


@pytest.mark.parametrize(
    ("override", "name"),
    [
        ("loader.passes=1", "loader.passes"),
        ("loader.batch_size=2", "loader.batch_size"),
        ("sample.streams.action.horizon=9", "window of sample.streams.action"),
        ("sample.streams.action={horizon: 3, stride: 2}", "window of sample.streams.action"),
        ("sample.streams.action.normalize=zscore", "action.normalize"),
    ],
)
def test_what_cannot_be_honoured_is_named(marked, override, name):
    options = Options(overrides=(override,))
    with pytest.raises(ingest.ConfigError, match=f"cannot honour .*{name}"):
        base = settings.base_config(options, {"datasets": [{"path": str(marked)}]}, 4, 0)
        settings.with_streams(base, {"action": range(3)}, options)


def test_a_trainers_samples_keep_their_form_and_their_random_numbers(marked):
    def finish(sample):
        noise = torch.rand(2).bfloat16()
        return {"a": {"b/c": noise, "row": int(sample["index"])}, "text": np.asarray("x")}

    def noise_by_row(**loader):
        config = config_for(marked, NUMBERS, passes=1, **loader)
        batches = list(TrainerLoader(mapped(config, SampleMapper(finish, seed=1)), unpack))
        assert batches[0]["text"] == ["x"] * 32 and batches[0].keys() == {"a", "text"}
        rows, noise = (torch.cat([b["a"][key] for b in batches]) for key in ("row", "b/c"))
        return noise[rows.argsort()]

    first = noise_by_row(block_size=32)
    assert first.dtype == torch.bfloat16 and len(first.unique(dim=0)) > 290
    assert torch.equal(first, noise_by_row(block_size=96))


def test_a_workers_two_threads_never_run_a_trainers_code_at_once():
    """That code draws from global generators, and OpenTau's reads through a shared object."""
    both_inside, shared = threading.Barrier(2), {}

    def finish(sample):
        shared["row"] = sample["episode_row"]
        with suppress(threading.BrokenBarrierError):
            both_inside.wait(0.2)
        return {"row": shared["row"], "noise": torch.rand(()).item()}

    samples = [{"episode_index": 0, "episode_row": row, "position": row} for row in range(2)]
    mapper = SampleMapper(finish, seed=1)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(mapper, samples)) == list(map(mapper, samples))


def test_a_mapped_sample_has_the_pixels_of_a_plain_one(marked, tmp_path):
    """Blocks share their memory, and here padding and blank cameras fall where pixels were."""
    wide = {"path": marked, "sources": {"other": TOP}}
    ingest.write_dataset(tmp_path / "tall", [{TOP: np.full((90, 64, 16, 3), 200, np.uint8)}], 30)
    streams = {TOP: {"size": [32, 32], "offsets": [-1, 0]}, "other": {"optional": True}}
    config = config_for([wide, tmp_path / "tall"], streams, passes=1, block_size=32)
    found, expected = (joined(mapped(config, function)) for function in (dict, None))
    np.testing.assert_equal({key: found[key] for key in expected}, expected)


def test_mapped_samples_skip_faults_and_must_be_alike(damaged):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    config = config_for(
        damaged, NUMBERS, "mixture.on_error=skip", passes=1, shuffle=False, block_size=16
    )
    rows = [
        row for batch in mapped(config, lambda s: {"i": s["index"]}) for row in batch["i"].tolist()
    ]
    assert sorted(rows) == [*range(41), *range(101, 300)]
    with pytest.raises(ingest.ConfigError, match="one type and shape"):
        list(mapped(config, lambda sample: {"x": np.zeros(sample["index"])}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda batch: batch, None),
        (lambda batch: batch | {"state": batch["state"] + 0.5}, "0.5  (dataset 0, episode"),
        (lambda batch: batch | {"state": batch["state"].double()}, "torch.float64"),
        (lambda batch: batch | {"task": ["other"] * 32}, "not 'other'"),
        (lambda batch: batch | {"extra": batch["state"]}, "only the stock loader has it"),
    ],
)
def test_verify(marked, capsys, change, words):
    config = config_for(marked, NUMBERS)
    samples, starts = ingest.dataset(config), np.cumsum([0, 41, 60, 1, 37, 52, 45])

    def stock(places):
        found = [samples[starts[place.episode_index] + place.frame_index] for place in places]
        return change(torch.utils.data.default_collate(found))

    ours = TrainerLoader(mapped(config, None), dict)
    with pytest.raises(SystemExit) as ended:
        run_checks([SampleCheck("marked", ours, stock, {"position": "it is ours"})], 2)
    assert ended.value.code == bool(words)
    assert (words or "Equal in all") in capsys.readouterr().out


def test_ranks_validate_on_as_many_samples():
    shares = [equal_shard(range(10, 17), rank, 3) for rank in range(3)]
    assert shares == [[10, 11, 12], [13, 14, 15], [16, 10, 11]]
