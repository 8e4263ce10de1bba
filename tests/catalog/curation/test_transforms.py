import numpy as np
import pytest

import ingest
from ingest.augment import CameraDropout, ColorJitter, RandomCrop
from ingest.samples.maker import BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from tests.catalog.curation.support import config_with
from tests.support import TOP, in_order, joined, samples

# Both steps of the first camera's window are the same frame.
CAMERAS = {"top": {"source": TOP, "offsets": [0, 0]}, "other": {"source": TOP, "optional": True}}
IN_YAML = """
mixture: {datasets: [{path: %s}]}
sample:
  streams: {observation.images.top: {}}
  transforms:
    - {call: "ingest.augment:RandomCrop", args: {size: [24, 80]}}
    - ingest.augment:ColorJitter
"""


def augmented(root, transforms, streams=CAMERAS, **settings):
    tree = config_with(root, streams, **settings).model_dump(exclude_unset=True)
    return ingest.parse_config(tree | {"sample": tree["sample"] | {"transforms": transforms}})


def add_noise(values, rng):
    return values | {"noise": rng.normal(size=(len(rng), 2)), "one": rng.uniform(0, 1)}


def test_a_sample_is_the_same_in_any_block_and_from_the_cache(labelled):
    steps = [RandomCrop([24, 80]), ColorJitter(hue=0.1), CameraDropout(0.3), add_noise]
    pipeline = Pipeline(augmented(labelled, steps))
    maker = BlockMaker(pipeline.catalog, pipeline.transforms, uses_caches=True)
    whole = maker.make(pipeline.plan.samples(0, 60), Report())
    parts = joined(
        maker.make(pipeline.plan.samples(at, at + 6), Report()) for at in range(0, 60, 6)
    )
    for key in whole:
        np.testing.assert_array_equal(whole[key], parts[key])
    assert whole["top"].shape == (60, 2, 3, 24, 80) and len(np.unique(whole["noise"])) == 120
    np.testing.assert_array_equal(whole["top"][:, 0], whole["top"][:, 1])


def test_a_frame_is_changed_anew_each_time_it_comes(labelled):
    config = augmented(labelled, [add_noise], {"action": {}}, where="index = 0")
    assert len(set(samples(config, 50)["one"])) == 50
    indexed = ingest.dataset(config)
    first = indexed[0]["one"]
    assert indexed[0]["one"] == first
    indexed.set_epoch(1)
    assert indexed[0]["one"] != first


def test_a_crop_is_a_piece_of_the_frame(labelled):
    settings = {"where": "episode_index = 0 AND frame_index > 30"}
    plain = in_order(augmented(labelled, [], **settings))["other"]
    cropped = in_order(augmented(labelled, [RandomCrop([30, 94])], **settings))["other"]
    places = set()
    for frame, piece in zip(plain, cropped, strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(frame, piece.shape)[0]
        places.add(tuple(np.argwhere((windows == piece).all(axis=(2, 3, 4)))[0]))
    assert len(places) > 3


def test_dropout_blanks_and_masks_a_camera_but_never_all(labelled):
    found = in_order(augmented(labelled, [CameraDropout(0.5)], where="frame_index > 0"))
    has_top, has_other = (found[key].reshape(181, -1).any(axis=1) for key in CAMERAS)
    np.testing.assert_array_equal(found["other_mask"], has_other)
    assert (has_top | has_other).all() and 0.5 < has_top.mean() < 0.75


def test_validation_and_serving_are_not_augmented(labelled):
    steps = [ColorJitter(), CameraDropout(1.0), RandomCrop([24, 80])]
    config = augmented(labelled, steps, validation_episodes=[2])
    plain = in_order(augmented(labelled, [], validation_episodes=[2]), split="validation")["top"]
    centre = plain[..., 4:28, 8:88]
    np.testing.assert_array_equal(in_order(config, split="validation")["top"], centre)
    served = ingest.Preprocessor(config).observation({"top": plain[5]})
    np.testing.assert_array_equal(served["top"], centre[5])


def test_yaml_names_what_python_passes(labelled, tmp_path):
    (path := tmp_path / "run.yaml").write_text(IN_YAML % labelled)
    config = ingest.load_config(path)
    in_python = augmented(labelled, [RandomCrop([24, 80]), ColorJitter()], {TOP: {}})
    np.testing.assert_array_equal(samples(config, 16)[TOP], samples(in_python, 16)[TOP])
    assert ingest.describe(config)["shapes"][TOP] == (3, 24, 80)
    ingest.save_config(config, path)
    assert ingest.load_config(path) == config


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        ("nowhere:jitter", "Cannot import sample.transforms 'nowhere:jitter'"),
        ({"call": "ingest.augment:RandomCrop", "args": {"sise": 3}}, "'sise'.*Correct its args"),
        (RandomCrop([64, 64]), "which is only"),
        (ColorJitter(streams=["tpo"]), "'tpo'.*'top'"),
        (lambda values, rng: {}, "Return the whole dict"),
        (lambda values, rng: values | {"top": values["top"][0]}, "Keep the first axis"),
        (lambda values, rng: values | {"x": rng.random(3)}, "Start the size with len"),
    ],
)
def test_a_faulty_transform_is_refused(labelled, transform, words):
    with pytest.raises(ingest.ConfigError, match=words):
        samples(augmented(labelled, [transform]), 8)
