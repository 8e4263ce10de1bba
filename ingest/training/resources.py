"""Finds room for the trainers on a Ray cluster, at each start and as nodes join."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import ray
from ray.train import ScalingConfig
from ray.util import placement_group, placement_group_table, remove_placement_group

import ingest

_ACCELERATOR = "ray.io/accelerator-type"
_BUSY_S = 15.0  # How long to wait for resources that exist, but that other work still holds.
_RESTART_S = 180.0  # How long a lost node may take to be replaced, beside train.wait_for_nodes_s.
_SILENT_S = 100.0  # How long Ray may count a node that has stopped answering as alive.
_SETTLE_S = 60.0  # How long a node that has joined waits for others, so that one restart takes all.
_POLL_S = 0.2


class Resources:
    """What each trainer needs, and how many of them the cluster can run.

    Room is tested with placement groups, since Ray Train would wait for it without an end. A
    pending group also makes an autoscaler add nodes.
    """

    def __init__(self, settings: ingest.TrainConfig) -> None:
        self._settings, use_gpu = settings, settings.use_gpu
        if use_gpu is None:
            use_gpu = bool(settings.accelerator_type or ray.cluster_resources().get("GPU"))
        self._needs = {"CPU": settings.cpus_per_worker} | ({"GPU": 1.0} if use_gpu else {})
        accelerator = settings.accelerator_type
        self._labels = {_ACCELERATOR: accelerator} if accelerator else {}
        self._fewest = settings.min_workers or settings.workers

    def scaling_config(self, workers: int) -> ScalingConfig:
        return ScalingConfig(
            num_workers=workers,
            use_gpu="GPU" in self._needs,
            resources_per_worker=self._needs,
            label_selector=self._labels or None,
        )

    def wait_for_start(self) -> int:
        """Returns how many trainers a run starts with. It waits for all, if nodes may be added."""
        settings = self._settings
        if not settings.wait_for_nodes_s and self._capacity() < self._fewest:
            raise self._no_room()
        expected = (lambda: settings.workers) if settings.wait_for_nodes_s else self._capacity
        seconds = _BUSY_S + settings.wait_for_nodes_s
        return self._wait(seconds, expected, seconds)

    def wait_for_restart(self) -> int:
        """Returns how many trainers go on, as soon as the nodes that are alive can run enough."""
        return self._wait(_RESTART_S + self._settings.wait_for_nodes_s, self._capacity, _SILENT_S)

    @contextmanager
    def watch_for_room(
        self, workers: int, is_training: Callable[[], bool], on_room: Callable[[], None]
    ) -> Iterator[None]:
        """Within the context, a thread calls `on_room` once more than `workers` trainers fit."""
        missing, closed = self._settings.workers - workers, threading.Event()

        def watch() -> None:
            while not is_training():  # Until then, the trainers may not have taken their own room.
                if closed.wait(_POLL_S):
                    return
            with ExitStack() as stack:
                granted, since = self._request(stack, [1] * missing), time.monotonic()
                while not closed.wait(5 * _POLL_S):
                    if not (count := granted()):
                        since = time.monotonic()
                    elif count == missing or time.monotonic() - since > _SETTLE_S:
                        with suppress(ingest.StorageError):  # It is tried again.
                            on_room()
                            closed.wait()

        thread = threading.Thread(target=watch, daemon=True)
        if missing:
            thread.start()
        try:
            yield
        finally:
            closed.set()
            if missing:
                thread.join()

    def _wait(self, required_s: float, expected: Callable[[], int], expected_s: float) -> int:
        """Returns how many trainers fit, or raises a `SetupError` if they are too few.

        It waits up to `required_s` for the fewest that may train, and up to `expected_s` for
        `expected()` of them.
        """
        started, spare = time.monotonic(), self._settings.workers - self._fewest

        def wait_until(condition: Callable[[], object], seconds: float) -> None:
            while not condition() and time.monotonic() < started + seconds:
                time.sleep(_POLL_S)

        with ExitStack() as stack:
            wait_until(required := self._request(stack, [self._fewest]), required_s)
            if not required():
                raise self._no_room()
            further = self._request(stack, [1] * spare)
            seconds = max(expected_s, time.monotonic() - started + _BUSY_S)
            wait_until(lambda: further() >= min(spare, expected() - self._fewest), seconds)
            return self._fewest + further()

    def _request(self, stack: ExitStack, sizes: list[int]) -> Callable[[], int]:
        """Asks for a group of trainers of each size, and holds them until `stack` is closed.

        Returns a function that counts the groups that have been granted.
        """
        groups = []
        for size in sizes:
            selectors = [self._labels] * size if self._labels else None
            groups.append(placement_group([self._needs] * size, bundle_label_selector=selectors))
            stack.callback(remove_placement_group, groups[-1])
        return lambda: sum(placement_group_table(group)["state"] == "CREATED" for group in groups)

    def _nodes(self) -> list[dict[str, float]]:
        """Returns the resources of each node that trainers may run on."""
        return [
            node["Resources"]
            for node in ray.nodes()
            if node["Alive"] and self._labels.items() <= node["Labels"].items()
        ]

    def _capacity(self) -> int:
        """Returns how many trainers the nodes could run, if no other work were on them."""
        needs = self._needs.items()
        return sum(min(int(node.get(k, 0) / n + 1e-9) for k, n in needs) for node in self._nodes())

    def _no_room(self) -> ingest.SetupError:
        settings, nodes = self._settings, self._nodes()
        each = " and ".join(f"{amount:g} {name}" for name, amount in self._needs.items())
        held = " and ".join(
            f"{sum(n.get(name, 0) for n in nodes):g} {name}" for name in self._needs
        )
        where = f" on nodes marked {settings.accelerator_type}" if self._labels else ""
        busy = ", and other work holds some of that" if self._capacity() >= self._fewest else ""
        setting = "train.min_workers" if settings.min_workers else "train.workers"
        return ingest.SetupError(
            f"{setting} is {self._fewest} and each needs {each}, but the cluster has "
            f"{held}{where}{busy}. Lower {setting} or train.cpus_per_worker, or add nodes; for a "
            "cluster that adds them itself, set train.wait_for_nodes_s."
        )
