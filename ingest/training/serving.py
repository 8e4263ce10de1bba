"""A trained model that takes one robot's observations, and returns its commands."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import ingest
from ingest.training.manifests import Manifest


class Policy:
    """The result of `load_policy`. Call it with an observation to get a chunk of actions.

    Attributes:
        fps: The rate in Hz at which to play a chunk's rows, or None if they are unevenly spaced.
        times: When each row is due, in seconds after the observation.
        observation_fps: The rate in Hz at which it expects observations.
        observation_shapes: The keys that it needs, with the shapes at which they were recorded.
        action_columns: For each column of a chunk, its stored key and its index there.
        action_names: The columns' names, with None where the dataset declares none.
        task: The instruction for observations that have no "task".
        model: The torch module, in evaluation mode.
        device: Where the model is.
        dataset: The name of the dataset whose robot it serves.
        step: The checkpoint's step.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        manifest: Manifest,
        dataset: str,
        step: int,
        device: torch.device,
        preprocessor: ingest.Preprocessor,
        task: str | None,
        **session: Any,
    ) -> None:
        description, precision = manifest.description, manifest.config.train.precision
        self.model, self.device, self.dataset, self.step = model, device, dataset, step
        self._is_bf16 = precision == "bf16" or (precision == "auto" and device.type == "cuda")
        self._sample_keys = set(description["shapes"])
        default = "actions" if "actions" in description["streams"] else "action"
        self._session = preprocessor.session(
            getattr(model, "action_stream", default),
            inputs=getattr(model, "input_streams", None),
            **session,
        )
        chunk = self._session.chunk
        self.fps, self.times = chunk.fps, chunk.times
        self.action_columns, self.action_names = chunk.columns, chunk.names
        self.observation_fps = self._session.observation_fps
        self.observation_shapes = self._session.observation_shapes
        (tasks,) = (entry["tasks"] for entry in description["datasets"] if entry["name"] == dataset)
        self.task = tasks[0] if task is None and len(tasks) == 1 else task

    def __repr__(self) -> str:
        keys = ", ".join(f"{key} {list(shape)}" for key, shape in self.observation_shapes.items())
        shape = [len(self.times), *filter(None, [len(self.action_columns)])]
        rate = f"at {self.fps:g} Hz" if self.fps else "at its `times`"
        return (
            f"<Policy for {self.dataset!r}, step {self.step}, on {self.device}: takes {keys} at "
            f"{self.observation_fps:g} Hz; returns {shape} to play {rate}>"
        )

    def __call__(self, observation: Mapping[str, Any] | None = None) -> np.ndarray:
        """Adds an observation to the history, and predicts from it.

        Args:
            observation: One tick's values, under the keys and in the units that the dataset stores,
                and optionally "task". Images are uint8 RGB, HWC or CHW. None predicts from the
                latest call of `observe`.

        Returns:
            The actions as [steps, width], in the units that the dataset stores.

        Raises:
            ConfigError: A key is missing, a value has the wrong shape or type, or the model's
                output is not finite.
        """
        sample = self._session.inputs(observation, self.task)
        batch = {key: self._as_batch(value) for key, value in sample.items()}
        predict: Any = self.model.predict
        try:
            with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, self._is_bf16):
                chunks = predict(batch)
        except KeyError as error:
            if (key := next(iter(error.args), None)) not in self._sample_keys - batch.keys():
                raise
            remedy = "If the robot observes it, list it in the model's `input_streams`."
            if key == "task" or str(key).endswith("index"):
                remedy = "Pass it in the observation" + (
                    ", or set `policy.task`." if key == "task" else "."
                )
            raise ingest.ConfigError(
                f"The model's `predict` reads {key!r}, which the batch lacks. {remedy}"
            ) from error
        if not isinstance(chunks, torch.Tensor) or chunks.shape[:1] != (1,):
            found = (
                list(chunks.shape) if isinstance(chunks, torch.Tensor) else type(chunks).__name__
            )
            raise ingest.ConfigError(
                f"The model's `predict` returned {found} for a batch of one. Return a tensor with "
                "the shape that the action stream has in a batch."
            )
        return self._session.actions(chunks[0])

    def observe(self, observation: Mapping[str, Any]) -> None:
        """Adds an observation to the history without running the model.

        Args:
            observation: As for a call. Only the keys that have a history are required.
        """
        self._session.observe(observation)

    def update(self, values: Mapping[str, Any]) -> None:
        """Adds values to the latest observation, for a model that takes its past actions.

        Args:
            values: Such as `{"action": command}`, once that command has been sent.
        """
        self._session.update(values)

    def synchronizer(self) -> ingest.Synchronizer:
        """Starts to make observations from stamped messages, by the rule that made training's rows.

        Returns:
            An object with `add(key, value, stamp_ns, names)` and `row(time_ns)`.
        """
        return self._session.synchronizer()

    def reset(self) -> None:
        """Forgets the history, and calls the model's `reset` if it has one. Call it per episode."""
        self._session.reset()
        if callable(reset := getattr(self.model, "reset", None)):
            reset()

    def _as_batch(self, value: Any) -> Any:
        """Adds a batch axis. As in the loader's batches, text becomes a list."""
        array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)[None]
        return (
            array.tolist() if array.dtype.kind in "OU" else torch.tensor(array, device=self.device)
        )
