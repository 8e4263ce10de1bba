"""A random config with its statistics, and the comparison of its samples with the reference's."""

from dataclasses import dataclass, field

import numpy as np

import ingest
from tests.properties import reference_loader as reference
from tests.properties.cases import TWINS, draw_config


@dataclass
class Case:
    seed: int
    tree: dict
    _expected: dict = field(default_factory=dict, repr=False)
    unchecked = frozenset()  # Keys whose values the reference does not know.

    @classmethod
    def draw(cls, seed, robots, scratch):
        case = cls(seed, draw_config(seed, robots, scratch))
        ingest.stats(case.config)
        return case

    @property
    def config(self):
        datasets = [self.as_configured(entry) for entry in self.tree["mixture"]["datasets"]]
        mixture = self.tree["mixture"] | {"datasets": datasets}
        return ingest.parse_config(self.tree | {"mixture": mixture})

    def as_configured(self, entry):
        """Returns the dataset that the loader reads where the reference reads `entry`."""
        return entry

    def held_out(self):
        """Returns each dataset's validation episodes. The manual leaves their choice open."""
        found = []
        for entry in self.tree["mixture"]["datasets"]:
            if "validation_episodes" in entry or "validation_fraction" not in self.tree["mixture"]:
                found.append(set(entry.get("validation_episodes", ())))
            else:
                found.append(episodes_of("validation", entry["path"], self.tree["mixture"]))
        return found

    def frequencies(self):
        return reference.frequencies(self.tree, TWINS, self.held_out())

    def expected(self, place):
        """Returns the reference's sample, after the transforms that are not random."""
        if place not in self._expected:
            sample = self._expected[place] = reference.sample(self.tree, *place)
            if any(name.endswith("reverse_state") for name in self.tree["sample"]["transforms"]):
                sample["state"] = -sample["state"]
        return self._expected[place]

    def check(self, batches, is_training=True):
        """Asserts that each sample is the reference's, and returns their places."""
        places = []
        for batch in batches:
            found = places_in(batch)
            expected = [self.expected(place) for place in found]
            batch = without_noise(batch) if is_training else batch
            assert batch.keys() - {"position"} == expected[0].keys()
            for key in expected[0].keys() - {"task", *self.unchecked}:
                assert_close(batch[key], np.array([sample[key] for sample in expected]), key)
            for task, sample in zip(batch["task"], expected, strict=True):
                entry = self.tree["mixture"]["datasets"][sample["dataset_index"]]
                prompts = entry.get("prompts", {}) if is_training else {}
                assert task in prompts.get(sample["task"], [sample["task"]])
            places += found
        return places


def assert_close(found, expected, name):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape, name
    if expected.dtype == np.uint8:  # torch rounds after each of the two axes that it scales.
        assert found.dtype == np.uint8 and np.abs(found.astype(int) - expected).max() <= 1, name
    elif expected.dtype.kind == "f" and name != "clock":  # That stream asks for float64.
        assert found.dtype == np.float32, name
        assert np.allclose(found, expected, 1e-4, 1e-4, equal_nan=True), name
    else:
        assert found.dtype == expected.dtype and np.array_equal(found, expected), name


def without_noise(batch):
    if "noise" not in batch:
        return batch
    return {k: v for k, v in batch.items() if k != "noise"} | {
        "state": batch["state"] - batch["noise"]
    }


def places_in(batch):
    columns = (batch[key].tolist() for key in ("dataset_index", "episode_index", "frame_index"))
    return list(zip(*columns, strict=True))


def episodes_of(split, path, mixture, **entry):
    """Returns the episodes that one dataset has in a split, by the mixture's fraction and seed."""
    settings = {key: mixture[key] for key in ("validation_fraction", "validation_seed")}
    tree = {
        "mixture": settings | {"datasets": [{"path": str(path), **entry}]},
        "sample": {"streams": {"action": {}}},
    }
    samples = ingest.dataset(ingest.parse_config(tree), split=split)
    return {int(sample["episode_index"]) for sample in samples.__getitems__(range(len(samples)))}
