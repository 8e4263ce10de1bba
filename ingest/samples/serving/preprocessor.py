"""Applies training's preprocessing to one observation, and its inverse to actions. Needs no Ray."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ingest.catalog.streams import STANDARD_COLUMNS
from ingest.config import ConfigLike, as_config
from ingest.datasets.features import Correction
from ingest.errors import ConfigError, abridged, did_you_mean
from ingest.samples.numbers.transforms import Values, call_user, padded
from ingest.samples.sample_transforms import SampleTransforms
from ingest.samples.serving.actions import Prediction
from ingest.samples.serving.chunk import ChunkLayout
from ingest.samples.serving.dataset import ServedDataset
from ingest.samples.serving.inputs import PolicyInputs, ProcessedValues
from ingest.samples.serving.placeholders import Placeholder, PlaceholderCall, Sample, are_equal
from ingest.samples.serving.robot import Robot
from ingest.samples.serving.session import Session
from ingest.samples.serving.streams import as_array, check_keys

logger = logging.getLogger("ingest")
_HOOK_TRIALS = 32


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
        robot: The dataset's entry of `OpenMixture.robots()`, as of training. It takes the place of
            the files of statistics, and `session` needs it.

    Raises:
        ConfigError: The statistics were computed from another dataset, or with other settings.
    """

    def __init__(
        self,
        config: ConfigLike,
        dataset: str | None = None,
        undo_transform: bool | None = None,
        *,
        predicted: Collection[str] | None = None,
        robot: Mapping[str, Any] | None = None,
    ) -> None:
        config = as_config(config)
        names = config.mixture.names()
        if dataset is None and len(names) == 1:
            dataset = names[0]
        if dataset is None or dataset not in names:
            raise ConfigError(f"Name the dataset to serve as. {did_you_mean(dataset or '', names)}")
        self._sample, self._undo_transform = config.sample, undo_transform
        self._dataset = ServedDataset(
            config, dataset, None if robot is None else Robot.parse(robot, dataset)
        )
        self._streams = self._dataset.streams
        self._transforms = SampleTransforms(config.sample.transforms, is_training=False)
        used = [f"sample.{key}" for key in ("hook", "transforms") if getattr(config.sample, key)]
        self._user_steps = " or ".join(used)  # Empty if there are none.
        self._is_hook_untested, self._changed_by_hook = bool(config.sample.hook), set[str]()
        self._processed = ProcessedValues()
        if predicted is None:
            predicted = [name for name, s in self._streams.items() if s.is_prediction_target]
            if not config.sample.streams:  # Then all features are streams, whatever they are for.
                predicted = [name for name in self._streams if not name.startswith("observation.")]
        self._predicted = {predicted} if isinstance(predicted, str) else set(predicted)
        for name in self._predicted:
            self._require_stream(name)

    def __repr__(self) -> str:
        taken = [name for name in self._streams if name not in self._predicted]
        predicted = [name for name in self._streams if name in self._predicted]
        return (
            f"<Preprocessor for {self._dataset.name!r}: takes {abridged(taken, 8) or 'nothing'}; "
            f"predicts {abridged(predicted, 8) or 'nothing'}>"
        )

    def session(
        self,
        stream: str = "actions",
        *,
        inputs: Collection[str] | None = None,
        observation_fps: float | None = None,
        hooks_undone: bool = False,
    ) -> Session:
        """Starts to serve tick by tick, with the robot's stored keys and a history for windows.

        Args:
            stream: The stream that the model predicts.
            inputs: The streams that it takes. By default, all that are not `predicted`.
            observation_fps: The rate of the robot's ticks. By default, the dataset's.
            hooks_undone: As for `actions`.

        Returns:
            An object with `observe(observation)`, `inputs(observation)`, `actions(chunk)`,
            `update(values)`, `reset()` and `synchronizer()`.

        Raises:
            ConfigError: There is no `robot`, or no robot could observe an input.
        """
        dataset, fps = self._dataset, self._sample.fps
        if (robot := dataset.robot) is None:
            raise ConfigError("A session needs the robot's keys. Pass Preprocessor its `robot`.")
        if inputs is None:
            inputs = self._streams.keys() - self._predicted - {stream}
        for name in (stream, *inputs):
            self._require_stream(name)
        if stream not in robot.streams:
            raise ConfigError(f"Dataset {dataset.name!r} has no {stream!r}. Serve as another one.")
        others, undo = self._streams.keys() - set(inputs), self._undo_transform
        ours = Preprocessor(dataset.config, dataset.name, undo, predicted=others, robot=dict(robot))
        for name, served in self._streams.items():  # The session rotates and flips each frame.
            ours._streams[name] = dataclasses.replace(served, correction=Correction())
        window_fps = fps if isinstance(fps, int | float) else robot.fps
        is_stored = undo is not False or not dataset.settings.transform
        chunk = ChunkLayout.of(robot, self._streams[stream], window_fps, is_stored)
        actions = functools.partial(ours.actions, stream=stream, hooks_undone=hooks_undone)
        return Session(
            dataset, robot, stream, inputs, chunk, observation_fps, ours.observation, actions
        )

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
        raw = self._validate(values, cameras=True)
        sample, absent = self._before_hook(values, raw), set[str]()
        for name, stream in self._streams.items():
            is_blank = name not in self._predicted or stream.is_camera or name in values
            if stream.config.optional and name not in raw and is_blank:
                like = stream.validate(values[name]) if name in values else None
                sample |= {name: stream.blank(like)[()]} | stream.masks({}, is_present=False)
                absent.add(name)
        if self._user_steps:
            trial = self._try_user_steps(sample, absent, _max_width(raw))
            if self._is_hook_untested:
                self._test_hook(trial, values, raw)
            sample = trial.result(sample)
        else:
            sample = self._run_user_steps(sample, absent)
        if "dataset_index" not in values:
            sample.pop("dataset_index", None)
        inputs = PolicyInputs({**values, **sample})
        numbers = {k: value for k, value in raw.items() if not self._streams[k].is_image(value)}
        self._processed.record(numbers, inputs)
        inputs.hook, inputs.changed_by_hook = self._sample.hook, self._changed_by_hook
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
        self._processed.require_raw(observation)
        raw = self._validate({k: v for k, v in observation.items() if k != stream}, cameras=False)
        reference = self._streams[stream].config.delta
        if reference and reference not in raw:
            raise ConfigError(f"{stream!r} is a delta. Pass the observation, with {reference!r}.")
        prediction = Prediction(self._dataset, self._streams[stream], as_array(chunk), raw, width)
        if self._user_steps and not hooks_undone:
            self._require_unchanged(stream, prediction, observation, raw)
        return prediction.to_robot_units(self._undo_transform)

    def _require_stream(self, name: str) -> None:
        if name not in self._streams:
            raise ConfigError(f"There is no stream {name!r}. {did_you_mean(name, self._streams)}")

    def _validate(self, values: Mapping[str, Any], cameras: bool) -> Values:
        """Returns the validated streams of `values`, less optional ones whose mask is false."""
        return {
            name: stream.validate(values[name])
            for name, stream in self._streams.items()
            if name in values and (cameras or not stream.is_camera)
            if not stream.config.optional or as_array(values.get(f"{name}_mask", True)).all()
        }

    def _before_hook(self, values: Mapping[str, Any], raw: Values) -> Sample:
        """Runs the transform, deltas, poses and normalising, and adds the masks."""
        dataset, streams = self._dataset, self._streams
        batch = {k: v[None] for k, v in raw.items() if not streams[k].is_image(v)}
        if dataset.settings.transform and batch:
            placeholders = dataset.placeholders(_max_width(raw), self._predicted, is_stored=True)
            what = f"The transform of {dataset.name!r}"
            batch = PlaceholderCall(dataset.transform, batch, placeholders, what).result(batch)
        steps = dataset.steps(batch)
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
        batch = steps.finish(steps.apply_rescale(batch))
        sample: Sample = raw | {name: value[0] for name, value in batch.items()}
        for name in raw:
            sample |= streams[name].masks(values)
        given = {key: values[key] for key in STANDARD_COLUMNS if key in values}
        return {"dataset_index": np.int64(dataset.number)} | given | sample

    def _try_user_steps(self, sample: Sample, absent: set[str], width: int) -> PlaceholderCall:
        """Calls `_run_user_steps`, with placeholders for the keys that `sample` lacks."""
        placeholders = self._dataset.placeholders(width, self._predicted, is_stored=False)
        placeholders += [_placeholder_column(key) for key in STANDARD_COLUMNS]
        step = functools.partial(self._run_user_steps, absent=absent)
        return PlaceholderCall(step, sample, placeholders, self._user_steps)

    def _run_user_steps(self, sample: Sample, absent: set[str]) -> Sample:
        """Runs the hook, padding and `sample.transforms`. Absent streams stay blank."""
        before = sample
        if hook := self._sample.hook:
            blanks = {name: np.copy(sample[name]) for name in absent}
            given = copy.deepcopy(sample) if self._is_hook_untested else {}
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
        columns = self._transforms(columns, np.zeros(1, np.uint64))
        return {key: column[0] for key, column in columns.items()}

    def _test_hook(self, trial: PlaceholderCall, values: Mapping[str, Any], raw: Values) -> None:
        """Refuses a hook that augments, which would add its noise to the robot's observations.

        It also warns that the hook has run, if a second call by the program could do harm.
        """
        for _ in range(_HOOK_TRIALS):
            if changed := sorted(trial.random_keys() & raw.keys()):
                raise ConfigError(
                    f"sample.hook changes {changed[0]!r} at random. Move that part to "
                    "sample.transforms, where it runs in training only, or serve with the override "
                    "sample.hook=null."
                )
        self._is_hook_untested = False
        if changed := sorted(self._changed_by_hook & values.keys()):
            logger.warning(
                "Preprocessor.observation runs sample.hook, which changes %s. Do not call the "
                "hook on its result as well.",
                changed,
            )

    def _require_unchanged(
        self, name: str, prediction: Prediction, observation: Mapping[str, Any], raw: Values
    ) -> None:
        """Raises if the hook or the transforms change a predicted stream, which cannot be undone.

        It tries them on dummy actions, and on the predicted ones.
        """
        stream = self._streams[name]
        sample = self._before_hook(observation, raw)
        for key, camera in self._streams.items():
            if camera.is_camera:  # Blank frames spare the resizing.
                sample |= camera.dummy_values(0, is_stored=False)
                if key in observation and not (camera.config.size or camera.layout):
                    sample[key] = camera.validate(observation[key])
        dummy = stream.dummy_values(prediction.width, is_stored=False)
        for actions in (dummy[name], *prediction.values[: int(prediction.is_whole)]):
            given = actions.astype(stream.dtype or np.float32)
            found = self._try_user_steps(sample | dummy | {name: given}, set(), prediction.width)
            if stream.config.pad_to:
                given = padded(given[None], name, stream.config, self._dataset.name)[0][0]
            if not are_equal(found.first[name], given):
                raise ConfigError(
                    f"{self._user_steps} changes {name!r}, which cannot be undone here. "
                    "Undo that on the policy's output, and then pass hooks_undone=True. Or make it "
                    "the dataset's transform, with an inverse_transform."
                )


def _max_width(raw: Values) -> int:
    """Guesses the width of a stream that nothing describes, from the observed vectors."""
    return max((value.shape[-1] for value in raw.values() if value.ndim in (1, 2)), default=1)


def _placeholder_column(key: str) -> Placeholder:
    values = ("", "a dummy task") if key == "task" else np.array([0, 999_983])
    return Placeholder(key, [key], lambda trial: {key: values[trial]})


def _as_column(value: Any) -> np.ndarray:
    array = as_array(value)
    return (array.astype(object) if array.dtype.kind == "U" else array)[None]
