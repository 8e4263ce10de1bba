"""A user's function is tried in the caller's process, before Ray starts."""

import random
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest

import ingest
from ingest.samples.pipeline import Pipeline
from ingest.samples.trial import try_user_code
from tests.support import NUMBERS, TOP, config_for, data_file, edit_column, with_entry

calls, gate = [], threading.Event()


def typo(values, rng=None):
    return values["tpo"]


def note(values, rng=None):
    calls.append(values)
    random.seed(0), np.random.seed(0)
    return values


def needs_finite(values):
    np.asarray_chkfinite(values["actions"])
    return values


def fails_in_episode_0(sample):
    return typo(sample) if sample["episode_index"] == 0 else sample


def needs_a_package(sample):
    import only_on_the_workers  # noqa: F401


def hang(sample):
    gate.wait(60)
    return sample


def setting(place, name):
    path = f"{__name__}:{name}"
    return f"{place}=['{path}']" if place.endswith("transforms") else f"{place}={path}"


def tried(config, map_sample=None, **options):
    pipeline = Pipeline(config)
    try_user_code(pipeline.catalog, pipeline.transforms, map_sample, **options)


class Unsized:
    def __iter__(self):
        return iter(range(100))


def first_batch(config, **options):
    with ingest.loader(config, format="numpy", **options) as loader:
        return next(iter(loader))


def in_a_thread(config, **options):
    return ThreadPoolExecutor(1).submit(first_batch, config, **options).result()


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("Ray would have started.")

    for name in ("owned.start", "stream.connect", "cluster.tasks._on_ray"):
        monkeypatch.setattr(f"ingest.graph.{name}", refuse)
    calls.clear()


PLACES = ["sample.hook", "sample.transforms", "mixture.datasets.1.transform"]
ENTRIES = {
    "loader": first_batch,
    "a loader in a thread": in_a_thread,
    "a sampler without a length": lambda c, **o: first_batch(c, sampler=Unsized(), **o),
    "pooled_statistics": ingest.pooled_statistics,
    "stream": ingest.stream,
    "dataset": ingest.dataset,
    "bench": ingest.bench,
    "OpenMixture": lambda config: ingest.OpenMixture(config).validate(),
    "stats": lambda config: ingest.stats(config, "unwritten"),
}


@pytest.mark.parametrize(
    ("entry", "place"),
    [
        *((entry, place) for entry in list(ENTRIES)[:-1] for place in PLACES),
        *((entry, "map_sample") for entry in list(ENTRIES)[:4]),
        ("stats", PLACES[2]),
    ],
)
def test_the_error_comes_with_its_own_traceback(marked, tmp_path, monkeypatch, entry, place):
    monkeypatch.chdir(tmp_path)
    entries = [{"path": marked, "weight": 1e6}, {"path": marked, "weight": 1}]
    overrides = [setting(place, "typo")] if place in PLACES else []
    config = config_for(entries, NUMBERS | {TOP: {}}, *overrides, decode_workers=2)
    with pytest.raises(KeyError, match="tpo") as raised:
        ENTRIES[entry](config, **({} if overrides else {"map_sample": typo}))
    assert traceback.extract_tb(raised.tb)[-1].name == "typo"


def test_train_raises_it_in_the_driver(marked, tmp_path):
    overrides = setting("sample.hook", "typo"), f"train.run_dir={tmp_path}"
    with pytest.raises(KeyError, match="tpo"):
        ingest.training.run(config_for(marked, NUMBERS, *overrides, decode_workers=0))


@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_a_faulty_episode_is_not_blamed_on_the_function(damaged, on_error):
    edit_column(data_file(damaged), "action", lambda rows: [[np.nan] * 3] * 41 + rows[41:])
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    policy = f"mixture.on_error={on_error}"
    tried(config_for(damaged, NUMBERS, policy), note)
    assert [sample["episode_index"] for sample in calls] == [2]
    only_faulty = {"path": damaged, "episodes": [0, 1], "transform": f"{__name__}:needs_finite"}
    tried(config_for(only_faulty, NUMBERS, policy), note)
    assert len(calls) == 1


def test_a_function_that_fails_in_one_episode_is_left_to_the_run(marked):
    config = config_for(marked, NUMBERS, setting("sample.hook", "fails_in_episode_0"))
    assert ingest.dataset(config)[50]["episode_index"] == 1


@pytest.mark.parametrize("start", [ingest.dataset, ingest.describe])
def test_it_leaves_the_function_and_the_generators_as_they_were(marked, start):
    class Lazy:
        def __call__(self, values, rng):
            self.lock = threading.Lock()
            return note(values)

    config = config_for(marked, NUMBERS).replace({"sample.transforms": [lazy := Lazy()]})
    before = random.getstate(), np.random.get_state()
    start(config)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)
    assert len(calls) == 1 and not vars(lazy) and cloudpickle.dumps(config)


def test_packages_that_only_the_workers_have(marked):
    tried(config_for(marked, NUMBERS, runtime_env={"pip": ["x"]}), needs_a_package)
    tried(config_for(marked, NUMBERS), needs_a_package, workers_may_differ=True)
    with pytest.raises(ImportError):
        tried(config_for(marked, NUMBERS), needs_a_package)


def test_a_function_that_hangs_is_reported(marked):
    with pytest.raises(ingest.LostWorkerError, match="hangs"):
        tried(config_for(marked, NUMBERS, stall_timeout_s=0.1), hang)
    gate.set()


def test_nothing_is_tried_twice(marked):
    config = config_for(marked, NUMBERS, setting("sample.hook", "note"), decode_workers=0)
    first_batch(config)
    assert len(calls) == config.loader.batch_size
    calls.clear()
    (mixture := ingest.OpenMixture(config)).validate()
    mixture = cloudpickle.loads(cloudpickle.dumps(mixture))
    mixture.with_config(config.replace({"loader.seed": 1})).validate()
    assert len(calls) == 1
    with pytest.raises(KeyError):
        mixture.with_config(config.replace({"sample.hook": f"{__name__}:typo"})).validate()
