"""For any config: the samples, their frequencies, their statistics, and serving."""

import copy
import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

import ingest
from tests.properties import reference_loader as reference
from tests.properties.cases import TWINS
from tests.properties.checks import Case, assert_close, places_in, without_noise
from tests.support import joined, stacked

_ROUNDS = 12  # How often an average frame comes in the part of an endless stream that is read.


def everything(config, split="train"):
    samples = ingest.dataset(config, split=split)
    return stacked(samples.__getitems__(range(len(samples))))


def test_each_sample_is_the_references_and_comes_as_often_as_it_should(case):
    config, shares = case.config, case.frequencies()
    passes, batch_size = config.loader.passes, config.loader.batch_size
    with ingest.loader(config, format="numpy") as loader:
        most = None if passes else max(_ROUNDS * len(shares), 1024) // batch_size
        counts = Counter(case.check([joined(itertools.islice(loader, most))]))
    if passes:
        assert counts == dict.fromkeys(shares, passes)
        return
    assert counts.keys() <= shares.keys()
    for number in {place[0] for place in shares}:
        of_dataset = {place: share for place, share in shares.items() if place[0] == number}
        total = sum(counts[place] for place in of_dataset)
        assert total / counts.total() == pytest.approx(sum(of_dataset.values()), abs=0.01)
        due = np.array(list(of_dataset.values())) / sum(of_dataset.values()) * total
        slack = 1 if np.ptp(due) < 1e-9 else 2 + 0.2 * due
        slack += bool(config.loader.shards)  # One shard may end a pass a lane after another.
        assert (np.abs([counts[place] for place in of_dataset] - due) <= slack + 1e-9).all()


def test_the_splits_divide_the_selected_frames_by_episode(case):
    numbers, held_out = range(len(case.tree["mixture"]["datasets"])), case.held_out()
    kept = [(n, *key) for n in numbers for key in reference.frame_weights(case.tree, n, TWINS)]
    validation = [place for place in kept if place[1] in held_out[place[0]]]
    assert case.check([everything(case.config)]) == sorted(set(kept) - set(validation))
    if validation:
        assert case.check([everything(case.config, "validation")], False) == validation


def test_a_custom_format_gives_the_references_samples(case):
    """An `EpisodeSource` has one task for each episode, so tasks are left out."""
    tree = copy.deepcopy(case.tree)
    tree["loader"]["passes"] = 1
    for entry in tree["mixture"]["datasets"]:
        entry["format"] = "tests.properties.user_code:ArraySource"
        entry["format_args"] = {"fps": reference.read_dataset(entry["path"])[0]}
        if "task" in entry.get("where", ""):
            del entry["where"]
    custom = Case(case.seed, tree)
    with ingest.loader(custom.config, format="numpy") as loader:
        for _ in range(2):  # The second epoch reads the frame cache.
            found = without_noise(joined(loader))
            places = places_in(found)
            assert sorted(places) == sorted(custom.frequencies())
            expected = [custom.expected(place) for place in places]
            for key in expected[0].keys() - {"task", "task_index"}:
                assert_close(found[key], np.array([sample[key] for sample in expected]), key)


def test_what_is_delivered_is_normalised_on_its_real_dimensions(case):
    shares, found = case.frequencies(), without_noise(everything(case.config))
    weights = np.array([shares.get(place, 0) for place in places_in(found)])
    is_pooled, groups = case.tree["sample"]["norm_stats"].endswith(".json"), defaultdict(list)
    for number, entry in enumerate(case.tree["mixture"]["datasets"]):
        groups["all" if is_pooled else entry.get("group", entry["name"])].append(number)
    streams = case.tree["sample"]["streams"]
    for name, numbers in itertools.product(streams, groups.values()):
        if not (method := streams[name].get("normalize")):
            continue
        for dim in range(found[name].shape[-1]):
            rows = np.isin(found["dataset_index"], numbers) & (weights > 0)
            rows &= found[f"{name}_dim_mask"][:, dim] if "pad_to" in streams[name] else True
            if not rows.any():
                continue
            values = found[name][rows, ..., dim].reshape(rows.sum(), -1).astype(float)
            each = np.broadcast_to(weights[rows, None], values.shape) / weights[rows].sum()
            each = each / values.shape[1]
            if method == "zscore":
                moments = (values * each).sum(), (values**2 * each).sum()
                assert moments == pytest.approx((0, 1), abs=1e-3), (name, dim)
            elif method == "minmax":
                assert (values.min(), values.max()) == pytest.approx((-1, 1), abs=1e-3), (name, dim)
            else:  # 1% lies beyond each end, give or take the value that is next to it.
                for sign in (-1, 1):
                    beyond = np.sort((sign * values)[sign * values > 1.001])
                    assert each[sign * values > beyond[:1].max(initial=1.001)].sum() <= 0.0101


def test_serving_gives_trainings_inputs_and_returns_the_stored_action(case):
    shares, streams = case.frequencies(), case.tree["sample"]["streams"]
    for place in random.Random(case.seed).sample(sorted(shares), 6):
        entry, expected = case.tree["mixture"]["datasets"][place[0]], case.expected(place)
        serving = ingest.Preprocessor(case.config, entry["name"], undo_transform=True)
        stored, _ = reference.stored_streams(case.tree, *place)
        targets = {name: stored.pop(name) for name in ("actions", "target") if name in stored}
        inputs = serving.observation(stored)
        for name in streams.keys() - targets.keys():
            for key in expected.keys() & {name, f"{name}_mask", f"{name}_dim_mask"}:
                assert_close(inputs[key], expected[key], key)
            assert (f"{name}_is_pad" in inputs) == (f"{name}_is_pad" in expected)
        for name, target in targets.items():
            width = target.shape[-1] + 2 * (name == "target")  # rot6d is two wider.
            actions = serving.actions(expected[name], stored, stream=name, width=width)
            if name == "target":  # A rotation has two quaternions.
                target[..., 3:7] *= np.sign(target[..., 6:7])
            np.testing.assert_allclose(actions, target, rtol=1e-4, atol=1e-4)
