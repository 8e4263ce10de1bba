"""Runs openpi's transforms on one of our samples, in a worker."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

import ingest
from ingest.trainers.batches import Sample, as_tensors, flatten, preserve_generators

Chain = Callable[[Sample], Sample]
NORMALISED = "state", "actions"
_PADDING_REMEDY = (
    "Pad them in the openpi config's data transforms, which serving runs too. Or add "
    "--ingest.serve=none, and pad the state with zeros yourself when you serve."
)


@dataclasses.dataclass
class AsLeRobot:
    """Runs `chain` on a sample in the form that LeRobot's dataset returns.

    LeRobot's frames are floats in 0..1, which openpi's transforms convert straight back to bytes.
    So the bytes are passed as they are, if a trial on noise shows that the result is the same.
    """

    chain: Chain
    cameras: list[str]
    prompt_from_task: bool
    # The trial's result, by which cameras a sample has. It says nothing of absent ones.
    takes_bytes: dict[tuple[bool, ...], bool] = dataclasses.field(default_factory=dict)

    def __call__(self, sample: Sample) -> Sample:
        present = tuple(bool(np.all(sample.get(f"{key}_mask", 1))) for key in self.cameras)
        if present not in self.takes_bytes:
            self.takes_bytes[present] = self._try_bytes(sample)
        return self._run(sample, self.takes_bytes[present])

    def __setstate__(self, state: Sample) -> None:
        """Keeps JAX off the trainer's GPU in the worker that unpickles this."""
        import jax

        jax.config.update("jax_platforms", "cpu")
        vars(self).update(state)

    def _run(self, sample: Sample, as_bytes: bool) -> Sample:
        item = as_tensors(sample)
        if not as_bytes:
            item |= {key: item[key].float() / 255 for key in self.cameras}
        if self.prompt_from_task:
            item["prompt"] = item["task"]
        return self.chain(item)

    def _try_bytes(self, sample: Sample) -> bool:
        random = np.random.default_rng(0)
        noise = {k: random.integers(0, 256, sample[k].shape, np.uint8) for k in self.cameras}

        def result(as_bytes: bool) -> dict[tuple[str, ...], np.ndarray]:
            with preserve_generators():
                found = self._run(copy.deepcopy(sample | noise), as_bytes)
            return {path: np.asarray(value) for path, value in flatten(found).items()}

        expected = result(False)
        try:
            found = result(True)
        except Exception:  # A user's transform may fail on bytes in any way.
            return False
        return found.keys() == expected.keys() and all(
            found[path].dtype == value.dtype and np.array_equal(found[path], value)
            for path, value in expected.items()
        )


@dataclasses.dataclass(frozen=True)
class AsServed:
    """Runs `chain` on what a served robot sends: no padding, and no camera that it lacks.

    openpi's transforms then pad the state and set `image_mask`, as they do when serving.
    """

    chain: Chain
    names: Sequence[str]  # Of the datasets.
    optional: Sequence[str]  # Of the cameras.
    padded: Sequence[str]  # The streams whose padding is cut off.
    widths: Mapping[str, int]  # The minimum width of each result.

    def __call__(self, item: Sample) -> Sample:
        name = self.names[int(item["dataset_index"])]
        absent = [key for key in self.optional if not item[f"{key}_mask"]]
        masks = {key: item[f"{key}_dim_mask"] for key in self.padded}
        narrow = [key for key, mask in masks.items() if mask.any() and not mask.all()]
        if not absent and not narrow:
            return self.chain(item)
        cut = {key: item[key][..., masks[key]] for key in narrow}
        cut |= {f"{key}_dim_mask": None for key in narrow}
        try:
            result = self.chain(item | cut | dict.fromkeys(absent))
        except ingest.IngestError:
            raise
        except Exception as error:
            self.chain(copy.deepcopy(item))  # An error with another cause is raised as it is.
            cause = f"{type(error).__name__}: {error}"
            if absent and (not narrow or isinstance(error, KeyError)):
                raise ingest.ConfigError(
                    f"A sample of {name!r} has no {' or '.join(absent)}, and the openpi config's "
                    f"data transforms need it ({cause}). Let them set its image_mask to false "
                    "where it is missing, as AlohaInputs does, or repack without this camera."
                ) from None
            raise ingest.ConfigError(
                f"The openpi config's transforms fail on the {' and '.join(narrow)} of {name!r} "
                f"without pad_to, which serving does not repeat ({cause}). {_PADDING_REMEDY}"
            ) from None
        if narrow and any(np.shape(result[key])[-1] < n for key, n in self.widths.items()):
            raise ingest.ConfigError(
                f"The openpi config's transforms do not pad the {' and '.join(narrow)} of "
                f"{name!r}, and serving does not repeat pad_to. {_PADDING_REMEDY}"
            )
        return result


def without_absent(item: Sample) -> Sample:
    """Removes the keys of absent cameras, which hold None until the repacking has read them."""
    present = {key: value for key, value in item.items() if value is not None}
    return {k: without_absent(v) if isinstance(v, dict) else v for k, v in present.items()}


@dataclasses.dataclass(frozen=True)
class WithoutPadding:
    """Runs `chain`, and sets to `fill` the dimensions of its `results` that come from `pad_to`.

    openpi's transforms drop our masks, and may move dimensions. So a padded sample runs a second
    time with other padding in its `streams`, and the dimensions that then differ are no data.
    """

    chain: Chain
    streams: Sequence[str]
    results: Sequence[str]
    fill: float

    def __call__(self, item: Sample) -> Sample:
        masks = {key: item.get(f"{key}_dim_mask") for key in self.streams}
        padding = {key: ~mask for key, mask in masks.items() if mask is not None and not mask.all()}
        if not padding:
            return self.chain(item)
        other = copy.deepcopy(item)  # The transforms write into their inputs.
        for shift, (key, is_padding) in enumerate(padding.items(), 1):
            other[key][..., is_padding] += shift  # The shifts differ, so no delta cancels them.
        with preserve_generators():
            shifted = self.chain(other)
        result = self.chain(item)
        for key in self.results:
            values = np.asarray(result[key])
            differs = (values != np.asarray(shifted[key])).reshape(-1, values.shape[-1]).any(0)
            # More would mean that a transform mixes padding into real dimensions, or is random.
            if differs.sum() <= max(int(is_padding.sum()) for is_padding in padding.values()):
                result[key] = np.where(differs, values.dtype.type(self.fill), values)
        return result


def finite_numbers(chain: Chain, item: Sample) -> Sample:
    """Runs `chain`, and returns only the state and the actions. Raises if one is not finite."""
    place = f"episode {item['episode_index']}, frame {item['frame_index']}"
    result = chain(item)
    for key in NORMALISED:
        if not np.isfinite(np.asarray(result[key])).all():
            raise ingest.DataError(
                f"After openpi's transforms, {key!r} is NaN or infinite in {place}, so it has no "
                "statistics. Correct the transforms, or exclude the episode."
            )
    return {key: np.asarray(result[key], np.float64) for key in NORMALISED}
