"""Undoes padding, normalising, poses, deltas and unit conversions on a policy's output."""

from collections.abc import Callable

import numpy as np

from ingest.errors import ConfigError
from ingest.samples.numbers.transforms import Values, call_user
from ingest.samples.serving.dataset import ServedDataset
from ingest.samples.serving.placeholders import PlaceholderCall, Sample, are_close, are_equal
from ingest.samples.serving.streams import ServedStream


class Prediction:
    """A predicted chunk of one stream. `values` is [batch, steps if it has a window, ...]."""

    def __init__(
        self,
        dataset: ServedDataset,
        stream: ServedStream,
        chunk: np.ndarray,
        observed: Values,
        width: int | None,
    ) -> None:
        """Validates the chunk's shape, and removes its padding.

        `observed` has the observation's numbers and text as stored, without a batch axis.
        """
        self._dataset, self._stream = dataset, stream
        self._observed = {name: value[None] for name, value in observed.items()}
        self._name, self._given_shape = stream.name, list(chunk.shape)
        self._steps = dataset.steps([stream.name])
        self._normaliser = self._steps.normalisers.get(stream.name)
        if chunk.dtype.kind not in "biuf" or not chunk.size or not np.isfinite(chunk).all():
            raise ConfigError(
                f"The predicted {self._name!r} are empty, NaN, infinite or no numbers. Check the "
                "policy and its inputs."
            )
        step = self._step_shape(chunk, width)
        pad_to = stream.config.pad_to
        if pad_to and chunk.shape[-1:] == (pad_to,):
            chunk = chunk[..., : step[-1]] if step else chunk[..., 0]
        self._leading = chunk.shape[: chunk.ndim - len(step)]
        if (*self._leading, *step) != chunk.shape or len(self._leading) > 1 + len(stream.time_axis):
            expected = [*stream.time_axis, *((*step[:-1], pad_to) if pad_to else step)]
            raise self._wrong_shape(f"training had {expected}")
        steps = (self._leading[-1:] or (1,)) if stream.time_axis else ()
        dtype = np.float64 if stream.dtype == "float64" else np.float32
        self.values = chunk.astype(dtype).reshape(-1, *steps, *step)
        self.is_whole = steps == stream.time_axis
        self.width = (step or (1,))[-1]

    def to_robot_units(self, undo_transform: bool | None) -> np.ndarray:
        """Returns the actions in the stored units or, without `undo_transform`, the transform's."""
        settings, name, values = self._dataset.settings, self._name, self.values
        inverse = settings.inverse_transform
        if self._normaliser:
            values = self._normaliser.undo(values, self._steps.is_scalar(name, values))
        if self._stream.config.delta or name in self._steps.poses:
            values = self._with_observation(lambda raw: self._undo_deltas(values, raw))
        values = self._steps.apply_rescale({name: values}, undo=True)[name]
        if undo_transform and inverse:
            values = self._invert_transform(values)
        elif settings.transform and undo_transform is not False and self._transform_changes(values):
            remedy = "" if inverse else "give the dataset an inverse_transform, and "
            raise ConfigError(
                f"Dataset {self._dataset.name!r}: its transform {settings.transform!r} changes "
                f"{name!r}, so the policy does not predict the robot's units. Either {remedy}"
                "pass undo_transform=True, or, if your program converts the actions itself, pass "
                "undo_transform=False."
            )
        step = values.shape[1 + len(self._stream.time_axis) :]
        return values.reshape((*self._leading, *step))

    def _step_shape(self, chunk: np.ndarray, width: int | None) -> tuple[int, ...]:
        """Returns the unpadded shape of one step of the chunk."""
        stream, normaliser = self._stream, self._normaliser
        if (known := stream.real_shape) is not None:
            if width not in (None, (known or (1,))[-1]):
                raise ConfigError(
                    f"width is {width}, but {self._name!r} has {(known or (1,))[-1]} real "
                    f"dimensions in dataset {self._dataset.name!r}. Leave it out."
                )
            return known
        if stream.config.pad_to:
            step: tuple[int, ...] = (width or self._unpadded_width(),)
        else:
            is_narrow = not normaliser or len(normaliser.centre) == 1
            may_be_scalar = is_narrow and self._reference_shape() in (None, (), (1,))
            step = () if may_be_scalar and chunk.shape == stream.time_axis else chunk.shape[-1:]
        if normaliser and not normaliser.fits((step or (1,))[-1]):
            real = f"{step[-1]} real dimensions are asked for, and " if stream.config.pad_to else ""
            raise self._wrong_shape(f"{real}their statistics are {len(normaliser.centre)} wide")
        return step

    def _unpadded_width(self) -> int:
        """Finds the real width of a padded stream that has no layout."""
        sources, normaliser = self._stream.sources, self._normaliser
        if not self._dataset.settings.transform and all(source.indices for source in sources):
            return sum(len(s.indices or ()) for s in sources) + self._dataset.widening(self._name)
        if normaliser and len(normaliser.widths) == 1:
            return min(normaliser.widths)
        if normaliser and not normaliser.widths:
            # Its last dimensions may be padding, or real ones that were always 0.
            width = normaliser.unpadded_width
            if width == len(normaliser.centre) or self._reference_shape() == (width,):
                return width
        raise ConfigError(
            f"{self._name!r} is padded, and neither the statistics nor a dataset on this disk tell "
            "how many of its dimensions are real. Pass its width."
        )

    def _reference_shape(self) -> tuple[int, ...] | None:
        reference = self._stream.config.delta
        if reference is None or reference not in self._observed:
            return None
        return self._observed[reference].shape[
            1 + len(self._dataset.streams[reference].time_axis) :
        ]

    def _wrong_shape(self, fact: str) -> ConfigError:
        return ConfigError(
            f"The predicted {self._name!r} have the shape {self._given_shape}, but {fact}. Pass "
            "the policy's output for one observation."
        )

    def _run(self, step: Callable[[Sample], Sample], values: Values) -> PlaceholderCall:
        placeholders = self._dataset.placeholders(self.width, (), is_stored=True)
        what = f"The transform of {self._dataset.name!r}"
        return PlaceholderCall(step, values, placeholders, what)

    def _with_observation(self, step: Callable[[Values], np.ndarray]) -> np.ndarray:
        """Calls `step` with the observation, repeated for each of the batch's chunks."""
        key, count = f"the robot's {self._name}", len(self.values)

        def repeated(raw: Values) -> Sample:
            return {key: step({name: value.repeat(count, 0) for name, value in raw.items()})}

        return np.asarray(self._run(repeated, self._observed).result([key])[key])

    def _undo_deltas(self, values: np.ndarray, raw: Values) -> np.ndarray:
        name, reference = self._name, self._stream.config.delta
        others = self._steps.apply_rescale(self._dataset.transform(raw)) if reference else {}
        try:
            if name in self._steps.poses:
                values = self._steps.apply_poses(name, values, others, undo=True)
            return self._steps.apply_delta(name, values, others, +1) if reference else values
        except ConfigError as error:
            if (
                self._stream.layout
            ):  # The caller's shapes were validated, so the config is at fault.
                raise
            other = reference and f"{reference!r} of the shape {list(raw[reference].shape[1:])}"
            raise self._wrong_shape(f"that does not fit {other or 'their poses'}") from error

    def _transform_changes(self, values: np.ndarray) -> bool:
        """Returns whether the transform changes dummy, predicted or stored actions."""
        name, dataset, observed = self._name, self._dataset, self._observed
        width = (values.shape[1 + len(self._stream.time_axis) :] or (1,))[-1]
        batches = [observed | self._stream.dummy_values(width, is_stored=True)]
        batches += [observed | {name: values[:1]}] if self.is_whole else []
        batches += [dataset.examples] if name in dataset.examples else []
        for batch in batches:
            try:
                found = self._run(dataset.transform, batch).first[name]
            except Exception:  # It does something with them, or it could take any values.
                return True
            if not are_equal(found.astype(np.float32), batch[name].astype(np.float32)):
                return True
        return False

    def _invert_transform(self, values: np.ndarray) -> np.ndarray:
        """Applies the inverse transform, provided that the transform leads back to `values`."""
        name, dataset = self._name, self._dataset
        if not self.is_whole:
            steps = self._stream.time_axis[0]
            raise self._wrong_shape(f"an inverse_transform takes all {steps} steps of the window")
        setting = f"the inverse_transform of dataset {dataset.name!r},"
        path = str(dataset.settings.inverse_transform)

        def undo(transformed: Values) -> np.ndarray:
            given = {key: value.copy() for key, value in transformed.items()}
            return np.asarray(call_user(path, setting, given)[name], values.dtype)

        def forward(raw: Values) -> Values:
            return dataset.transform({key: value.copy() for key, value in raw.items()})

        has_examples = name in dataset.examples and self._stream.real_shape is not None
        inverts_examples = has_examples and are_close(
            undo(forward(dataset.examples)), dataset.examples[name]
        )

        def verified(raw: Values) -> np.ndarray:
            stored = undo(forward(raw) | {name: values})
            again = forward(raw | {name: stored})
            is_right = are_close(again[name], values) and (inverts_examples or not has_examples)
            # A prediction may lie beside all that the transform can give, as near a rotation.
            if not (is_right or (inverts_examples and are_close(undo(again), stored))):
                raise ConfigError(
                    f"Dataset {dataset.name!r}: its inverse_transform {path!r} does not undo its "
                    f"transform {dataset.settings.transform!r} on {name!r}. Correct it, or pass "
                    "undo_transform=False and convert the actions yourself."
                )
            return stored

        return self._with_observation(verified)
