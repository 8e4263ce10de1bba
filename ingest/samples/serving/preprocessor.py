"""The training stream's steps for one observation, and their inverse for actions. Without Ray."""

import copy
import dataclasses
import logging
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ingest.catalog.streams import STANDARD_COLUMNS
from ingest.config import Config
from ingest.errors import ConfigError, nearest
from ingest.samples.numbers.padding import padded
from ingest.samples.numbers.transforms import Values, call_user
from ingest.samples.sample_transforms import SampleTransforms
from ingest.samples.serving.actions import Prediction
from ingest.samples.serving.dataset import ServedDataset
from ingest.samples.serving.stand_ins import Sample, StandIn, WithStandIns, are_equal
from ingest.samples.serving.streams import as_array, check_keys

logger = logging.getLogger("ingest")
_REMEMBERED = 256  # Processed values, by which `actions` tells that it was not given raw ones.
_HOOK_TRIALS = 32
_Fingerprint = tuple[str, int]


class _Inputs(dict[str, Any]):
    """A result of `observation`, which knows the values that are no longer raw."""

    processed: Collection[_Fingerprint] = ()


class Preprocessor:
    """Gives a policy training's inputs, and turns its output back into the robot's actions.

    It needs the config and the statistics, and no dataset.

    Args:
        config: The one that the policy was trained with.
        dataset: In a mixture, the robot whose transform, deltas and statistics apply.
        undo_transform: What `actions` does if the dataset's `transform` changes the predicted
            stream. True undoes that with its `inverse_transform`, False returns the transformed
            units, and None refuses.
        predicted: The streams that the policy does not take, which an observation may lack. By
            default, those whose name or source starts with `action` or `next.` (unless their
            window is in the past), and those whose window reaches into the future.

    Raises:
        ConfigError: The statistics were computed from another dataset, or with other settings.
    """

    def __init__(
        self,
        config: Config,
        dataset: str | None = None,
        undo_transform: bool | None = None,
        *,
        predicted: Collection[str] | None = None,
    ) -> None:
        names = config.mixture.names()
        if dataset is None and len(names) == 1:
            dataset = names[0]
        if dataset is None or dataset not in names:
            raise ConfigError(f"Name the dataset to serve as. {nearest(dataset or '', names)}")
        self._sample, self._undo_transform = config.sample, undo_transform
        self._dataset = ServedDataset(config, dataset)
        self._streams = self._dataset.streams
        self._last_steps = SampleTransforms(config.sample.transforms, is_training=False)
        self._has_untried_hook, self._changed_by_hook = bool(config.sample.hook), set[str]()
        self._processed: deque[_Fingerprint] = deque(maxlen=_REMEMBERED)
        if predicted is None:
            predicted = [name for name, stream in self._streams.items() if stream.looks_predicted]
            if not config.sample.streams:  # Then all features are streams, whatever they are for.
                predicted = [name for name in self._streams if not name.startswith("observation.")]
        self._predicted = {predicted} if isinstance(predicted, str) else set(predicted)
        for name in self._predicted:
            self._require_stream(name)

    def observation(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Runs all of training's steps on one observation, other than the random transforms.

        Args:
            values: One sample's streams by name, without a batch axis, and `task` if the hook or a
                transform reads it. A stream's `_is_pad` may be given. Other keys pass through.

        Returns:
            The streams as the model saw them in training, with their masks, and the keys that the
            hook and the transforms add. Keys that they make from a predicted stream are left out.

        Raises:
            ConfigError: A stream is missing, misspelt or of the wrong shape or type, or its
                statistics are missing.
        """
        check_keys(values, self._streams, self._predicted)
        raw = self._checked(values, cameras=True)
        sample, absent = self._before_hook(values, raw), set[str]()
        for name, stream in self._streams.items():
            is_blank = name not in self._predicted or stream.is_camera or name in values
            if stream.config.optional and name not in raw and is_blank:
                like = stream.checked(values[name]) if name in values else None
                sample |= {name: stream.blank(like)[()]} | stream.masks({}, is_present=False)
                absent.add(name)
        if self._sample.hook or self._sample.transforms:
            finishing = self._finishing(sample, absent, _widest(raw))
            if self._has_untried_hook:
                self._require_repeatable(finishing, raw)
                self._announce_hook(values)
            sample = finishing.result(sample)
        else:
            sample = self._finished(sample, absent)
        if "dataset_index" not in values:
            sample.pop("dataset_index", None)
        inputs = _Inputs({**values, **sample})
        numbers = [k for k in raw if not self._streams[k].takes_as_frames(raw[k])]
        self._forget({_fingerprint(name, raw[name]) for name in numbers})
        changed = [name for name in numbers if not are_equal(raw[name], inputs[name])]
        inputs.processed = [_fingerprint(name, inputs[name]) for name in changed]
        self._processed.extend(inputs.processed)
        return inputs

    def actions(
        self,
        chunk: ArrayLike,
        observation: Mapping[str, Any] | None = None,
        *,
        stream: str = "actions",
        width: int | None = None,
        hooks_undone: bool = False,
    ) -> np.ndarray:
        """Undoes padding, normalising, poses, deltas, `rescale` and, on request, the transform.

        Args:
            chunk: The predicted actions. It may also be one step, or a batch of chunks that were
                all predicted from the one observation.
            observation: The raw one, which deltas need.
            stream: The stream that was predicted.
            width: Its number of real dimensions, if it is padded and nothing else tells.
            hooks_undone: Says that you have undone on `chunk` whatever `sample.hook` and
                `sample.transforms` do to this stream.

        Returns:
            The actions as the dataset stores them, with the leading axes of `chunk`.

        Raises:
            ConfigError: A step cannot be undone, or a value is missing or has the wrong shape.
        """
        self._require_stream(stream)
        observation = {} if observation is None else observation
        self._require_raw(observation)
        raw = self._checked({k: v for k, v in observation.items() if k != stream}, cameras=False)
        reference = self._streams[stream].config.delta
        if reference and reference not in raw:
            raise ConfigError(f"{stream!r} is a delta. Pass the observation, with {reference!r}.")
        prediction = Prediction(self._dataset, self._streams[stream], as_array(chunk), raw, width)
        if (self._sample.hook or self._sample.transforms) and not hooks_undone:
            self._require_unchanged(stream, prediction, observation, raw)
        return prediction.restored(self._undo_transform)

    def _require_stream(self, name: str) -> None:
        if name not in self._streams:
            raise ConfigError(f"There is no stream {name!r}. {nearest(name, self._streams)}")

    def _checked(self, values: Mapping[str, Any], cameras: bool) -> Values:
        """Returns the streams that are there, less the optional ones whose mask is false."""
        return {
            name: stream.checked(values[name])
            for name, stream in self._streams.items()
            if name in values and (cameras or not stream.is_camera)
            if not stream.config.optional or as_array(values.get(f"{name}_mask", True)).all()
        }

    def _before_hook(self, values: Mapping[str, Any], raw: Values) -> Sample:
        """Runs the transform, deltas, poses and normalising, and adds the masks."""
        dataset, streams = self._dataset, self._streams
        batch = {k: v[None] for k, v in raw.items() if not streams[k].takes_as_frames(v)}
        if dataset.settings.transform and batch:
            stand_ins = dataset.stand_ins(_widest(raw), self._predicted, is_stored=True)
            what = f"The transform of {dataset.name!r}"
            batch = WithStandIns(dataset.transform, batch, stand_ins, what).result(batch)
        steps = dataclasses.replace(dataset.steps(batch), transform=None)
        for name, value in batch.items():
            normaliser, pad_to = steps.normalisers.get(name), streams[name].config.pad_to
            step = value.shape[1 + len(streams[name].time_axis) :]
            width = (step or (1,))[-1] + dataset.widening(name)
            if width > (pad_to or width) or (normaliser and not normaliser.fits(width)):
                trained = len(normaliser.centre) if normaliser else f"at most {pad_to}"
                raise ConfigError(
                    f"The observation's {name!r} has the shape {list(raw[name].shape)}, which "
                    f"gives {width} dimensions where training had {trained}. Pass one sample's "
                    "value, as the dataset stores it."
                )
        sample: Sample = raw | {name: value[0] for name, value in steps.apply(batch).items()}
        for name in raw:
            sample |= streams[name].masks(values)
        given = {key: values[key] for key in STANDARD_COLUMNS if key in values}
        return {"dataset_index": np.int64(dataset.number)} | given | sample

    def _finishing(self, sample: Sample, absent: set[str], width: int) -> WithStandIns:
        """Runs `_finished`, with stand-ins for what the user's code reads and `sample` lacks."""
        stand_ins = self._dataset.stand_ins(width, self._predicted, is_stored=False)
        stand_ins += [_made_up_column(key) for key in STANDARD_COLUMNS]
        return WithStandIns(
            lambda own: self._finished(own, absent), sample, stand_ins, self._last_settings()
        )

    def _last_settings(self) -> str:
        used = [f"sample.{key}" for key in ("hook", "transforms") if getattr(self._sample, key)]
        return " or ".join(used)

    def _finished(self, sample: Sample, absent: set[str]) -> Sample:
        """Runs the hook, padding and `sample.transforms`. Absent streams stay blank."""
        before = sample
        if hook := self._sample.hook:
            blanks = {name: np.copy(sample[name]) for name in absent}
            given = copy.deepcopy(sample) if self._has_untried_hook else {}
            sample = call_user(hook, "sample.hook", sample) | blanks
            self._changed_by_hook |= {k for k in given if not are_equal(given[k], sample[k])}
        columns = {key: _as_column(value) for key, value in sample.items()}
        for name in columns.keys() & self._streams.keys():
            stream = self._streams[name]
            dtype = stream.dtype or _as_column(before.get(name, sample[name])).dtype
            columns[name] = columns[name].astype(dtype, copy=False)
            if stream.config.pad_to:
                columns[name], mask = padded(columns[name], name, stream.config, self._dataset.name)
                columns[f"{name}_dim_mask"] = mask[None] & (name not in absent)
        columns = self._last_steps(columns, np.zeros(1, np.uint64))
        return {key: column[0] for key, column in columns.items()}

    def _require_repeatable(self, finishing: WithStandIns, raw: Values) -> None:
        """Refuses a hook that augments, which would add its noise to the robot's observations."""
        for _ in range(_HOOK_TRIALS):
            if changed := sorted(finishing.random_keys() & raw.keys()):
                raise ConfigError(
                    f"sample.hook changes {changed[0]!r} at random. Move that part to "
                    "sample.transforms, where it runs in training only, or serve with the override "
                    "sample.hook=null."
                )
        self._has_untried_hook = False

    def _announce_hook(self, values: Mapping[str, Any]) -> None:
        """Says once that the hook has run, if a second call by the program could do harm."""
        if changed := sorted(self._changed_by_hook & values.keys()):
            logger.warning(
                "Preprocessor.observation runs sample.hook, which changes %s. Do not call the "
                "hook on its result as well.",
                changed,
            )

    def _require_unchanged(
        self, name: str, prediction: Prediction, observation: Mapping[str, Any], raw: Values
    ) -> None:
        """Tries the hook and the transforms on made-up actions, and on the predicted ones."""
        stream = self._streams[name]
        sample = self._before_hook(observation, raw)
        for key, camera in self._streams.items():
            if camera.is_camera:  # Blank frames spare the resizing.
                sample |= camera.stand_in(0, is_stored=False, is_predicted=False).make(0)
                if key in observation and not (camera.config.size or camera.layout):
                    sample[key] = camera.checked(observation[key])
        made_up = stream.stand_in(prediction.width, is_stored=False, is_predicted=True).make(0)
        for actions in (made_up[name], *prediction.values[: int(prediction.is_whole)]):
            given = actions.astype(stream.dtype or np.float32)
            found = self._finishing(sample | made_up | {name: given}, set(), prediction.width)
            if stream.config.pad_to:
                given = padded(given[None], name, stream.config, self._dataset.name)[0][0]
            if not are_equal(found.first[name], given):
                raise ConfigError(
                    f"{self._last_settings()} changes {name!r}, which cannot be undone here. Undo "
                    "that on the policy's output, and then pass hooks_undone=True. Or make it the "
                    "dataset's transform, with an inverse_transform."
                )

    def _require_raw(self, observation: Mapping[str, Any]) -> None:
        processed = {*self._processed, *getattr(observation, "processed", ())}
        for name in observation.keys() & {name for name, _ in processed}:
            if _fingerprint(name, observation[name]) in processed:
                raise ConfigError(
                    f"The observation's {name!r} is one that `observation` returned. Pass "
                    "`actions` the raw observation, as the robot gave it."
                )

    def _forget(self, raw: set[_Fingerprint]) -> None:
        """Forgets processed values that have since come from the robot, as zeros may."""
        kept = [fingerprint for fingerprint in list(self._processed) if fingerprint not in raw]
        self._processed = deque(kept, _REMEMBERED)


def _fingerprint(name: str, value: Any) -> _Fingerprint:
    array = as_array(value)
    return name, hash(array.astype(np.float32).tobytes()) if array.dtype.kind in "biuf" else 0


def _widest(raw: Values) -> int:
    """Guesses the width of a stream that nothing describes, from the observed vectors."""
    return max((value.shape[-1] for value in raw.values() if value.ndim in (1, 2)), default=1)


def _made_up_column(key: str) -> StandIn:
    values = ("", "a made-up task") if key == "task" else np.array([0, 999_983])
    return StandIn(key, [key], lambda trial: {key: values[trial]})


def _as_column(value: Any) -> np.ndarray:
    array = as_array(value)
    return (array.astype(object) if array.dtype.kind == "U" else array)[None]
