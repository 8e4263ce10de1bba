"""Builds the checks of `--ingest.verify` for one LeRobot dataset, or for each of a mixture."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers import settings, verify
from ingest.trainers.batches import Batch, TrainerLoader
from ingest.trainers.lerobot import policies, releases
from ingest.trainers.lerobot.batches import make_loader
from ingest.trainers.lerobot.data import Mixture
from ingest.trainers.lerobot.robots import Stream, describe_streams
from ingest.trainers.lerobot.statistics import QUANTILES
from ingest.trainers.options import Options
from ingest.trainers.verify import Check, SampleCheck, SampleId, Skipped, StatisticsCheck

_COMMON_KEYS = "task", "index", "episode_index", "frame_index", "timestamp"
Rows = dict[str, np.ndarray]  # By stream, one row for each frame.


def required_cameras(cfg: Any, meta: Any) -> list[str]:
    """Lists the cameras that the policy takes, and any that it needs but the data lacks."""
    policy, unused = cfg.trainable_config, policies.unused_cameras(cfg, meta)
    taken = [key for key in meta.camera_keys if key not in unused]
    may_lack_some = taken and hasattr(policy, "empty_cameras")
    if policy.type not in policies.READ_LISTED_CAMERAS or may_lack_some:
        return taken
    given = {cfg.rename_map.get(key, key) for key in taken}
    listed = (policy.input_features or {}).items()
    return taken + [key for key, f in listed if f.type == "VISUAL" and key not in given]


def dataset_checks(config: ingest.Config, dataset: Any, stock_statistics: Any) -> Iterator[Check]:
    """Yields the checks of one `LeRobotDataset`, whose statistics we may have replaced."""
    ours = make_loader(config, dataset, rank=0, world_size=1)
    unused = set(dataset.meta.features) - set(ingest.describe(config)["shapes"])
    language = {key for key in unused if dataset.meta.features[key]["dtype"] == "language"}
    unused -= language
    unused |= {f"{key}_is_pad" for key in unused & set(dataset.delta_timestamps or ())}

    def as_text(batch: Batch) -> Batch:
        return batch | {key: [*map(repr, batch[key])] for key in language & batch.keys()}

    def stock_batch(ids: list[SampleId]) -> Batch:
        samples = _read_samples(dataset, ids)
        lists = {key: [sample[key] for sample in samples] for key in language & samples[0].keys()}
        return _collate(samples, samples[0].keys() - unused - language) | as_text(lists)

    left_out = dict.fromkeys(unused, "the policy does not use them")
    yield SampleCheck(dataset.repo_id, ours.map(as_text), stock_batch, left_out)
    used = {key: stats for key, stats in (stock_statistics or {}).items() if key not in unused}
    name = f"{dataset.repo_id}, against its meta/stats.json"
    yield StatisticsCheck(name, dataset.meta.stats, used)


def mixture_checks(
    cfg: Any, config: ingest.Config, mixture: Mixture, options: Options
) -> Iterator[Check]:
    """Yields a check of each dataset's samples, and then those of the statistics."""
    config, switched_off = verify.without_extensions(config)
    if switched_off:
        yield Skipped(", ".join(switched_off), "The stock loader has no such step, so ours is off.")
    described = ingest.describe(config)
    rows: dict[int, Rows] = {}
    for index, dataset in enumerate(described["datasets"]):
        keys = [key for key in described["streams"] if key not in dataset["absent"]]
        streams = describe_streams(config, index, keys, mixture.statistics)
        try:
            stock = _StockDataset(cfg, config, index, dataset, streams)
        except Exception as error:  # LeRobot fails in many ways on what it cannot read.
            reason = error if isinstance(error, ingest.DataError) else verify.format_error(error)
            yield Skipped(dataset["name"], f"The stock loader cannot read it: {reason}")
            continue
        ours = make_loader(verify.draw_only_from(config, index), mixture, rank=0, world_size=1)
        yield stock.sample_check(ours, described["dtypes"])
        rows[index] = stock.read_rows([key for key in stock.streams if key in mixture.statistics])
    given = settings.base_config(options, None, cfg.batch_size, cfg.seed).mixture
    drops_frames = config.mixture.has_validation or any(
        d.drop_first or d.drop_last or d.frame_ranges or given.rules(d) for d in given.datasets
    )
    is_reproducible = not (drops_frames or set(switched_off) - {"prompts"} or cfg.resume)
    yield from _statistics_checks(config, mixture, rows, is_reproducible)


class _StockDataset:
    """One dataset of a mixture, read by LeRobot and then processed as `streams` describe."""

    def __init__(
        self,
        cfg: Any,
        config: ingest.Config,
        index: int,
        described: Mapping[str, Any],
        streams: Mapping[str, Stream],
    ) -> None:
        entry, self._name, fps = config.mixture.datasets[index], described["name"], described["fps"]
        if entry.format not in (None, "lerobot") or described["version"] != "v3.0":
            raise ingest.DataError(
                f"its format is {entry.format or described['version']}. To compare it, convert it "
                "with `ingest prepare`."
            )
        ratio = fps / config.sample.fps if isinstance(config.sample.fps, float) else 1
        self._windows = {key: s.window for key, s in (config.sample.streams or {}).items()}
        seconds: dict[str, list[float]] = {}
        self.streams: dict[str, Stream] = {}
        self._left_out = dict.fromkeys(described["absent"], "this dataset lacks them")
        for key, stream in streams.items():
            window = [round(step * ratio) / fps for step in self._windows[key] or ()]
            if any(source not in described["features"] for source, _ in stream.sources):
                self._left_out[key] = "LeRobot has no such feature"
            elif any(seconds.setdefault(source, window) != window for source, _ in stream.sources):
                self._left_out[key] = "LeRobot gives a feature only one window"
            elif entry.align == "row" and len(stream.shapes[0]) == 3:
                self._left_out[key] = "LeRobot finds frames by time, and not by row"
            else:
                self.streams[key] = stream
        tolerance = config.mixture.tolerance_s if entry.tolerance_s is None else entry.tolerance_s
        windows = {key: window for key, window in seconds.items() if window}
        self._dataset = _open(cfg, entry.path, described["commit"], windows or None, tolerance)

    def sample_check(self, ours: TrainerLoader, dtypes: Mapping[str, str]) -> SampleCheck:
        copied = {key: key for key in _COMMON_KEYS}  # Our keys, each with LeRobot's.
        for key, stream in self.streams.items():
            if self._windows[key]:
                copied[f"{key}_is_pad"] = f"{stream.sources[0][0]}_is_pad"
        sources = [source for stream in self.streams.values() for source, _ in stream.sources]

        def stock_batch(ids: list[SampleId]) -> Batch:
            stored = _collate(_read_samples(self._dataset, ids), {*copied.values(), *sources})
            batch = {key: stored[stock_key] for key, stock_key in copied.items()}
            for key, stream in self.streams.items():
                batch[key] = self._as_delivered(stream.apply(stored), key, dtypes[key])
            return batch

        ours = ours.map(lambda batch: {k: batch[k] for k in (*copied, *self.streams) if k in batch})
        return SampleCheck(self._name, ours, stock_batch, self._left_out)

    def _as_delivered(self, values: Any, key: str, dtype: str) -> Any:
        """Casts to the mixture's dtype, and gives an image camera the form of a video's frames."""
        if not isinstance(values, torch.Tensor):
            return values
        if self.streams[key].sources[0][0] not in self._dataset.meta.camera_keys:
            return values.to(getattr(torch, dtype))
        values = values[:, 0] if values.shape[1:-3] == (1,) else values
        wants_bytes = dtype == "uint8" and values.is_floating_point() and releases.takes_bytes()
        return (values * 255).round().to(torch.uint8) if wants_bytes else values

    def read_rows(self, keys: list[str]) -> Rows:
        """Reads all rows of some streams, without padding."""
        table = self._dataset.hf_dataset.with_format("numpy")
        rows = {"episode_index": np.asarray(table["episode_index"][:])}
        for key in keys:
            stream = self.streams[key]
            stored = {s: torch.from_numpy(np.asarray(table[s][:])) for s, _ in stream.sources}
            values = stream.apply(stored).double().numpy()
            rows[key] = values.reshape(-1, *values.shape[1:] or (1,))[..., : stream.width]
        return rows


def _open(cfg: Any, path: str, commit: str | None, windows: Any, tolerance_s: float) -> Any:
    """Opens a `LeRobotDataset` from a local folder or from the Hub."""
    from lerobot.datasets.factory import LeRobotDataset

    if path.startswith("hf://"):
        repo_id = path.removeprefix("hf://").removeprefix("datasets/").partition("@")[0]
        print(f"LeRobot downloads {repo_id}, as it would to train on it.", flush=True)
        arguments: dict[str, Any] = {"repo_id": repo_id, "revision": commit}
    elif Path(path).is_dir():
        # No repository can have this name, so LeRobot cannot download into the user's folder.
        arguments = {"repo_id": "a local folder", "root": path}
    else:
        raise ingest.DataError("it is neither a folder nor on the Hub.")
    if releases.takes_bytes():
        arguments["return_uint8"] = True
    arguments["video_backend"] = cfg.dataset.video_backend
    return LeRobotDataset(**arguments, delta_timestamps=windows, tolerance_s=tolerance_s)


def _statistics_checks(
    config: ingest.Config, mixture: Mixture, rows: Mapping[int, Rows], is_reproducible: bool
) -> Iterator[Check]:
    """Checks the run's pooled statistics if LeRobot's rows determine them, else each dataset's."""
    entries = config.mixture.datasets
    wanted = {"episode_index", *mixture.statistics}
    if is_reproducible and sum(table.keys() == wanted for table in rows.values()) == len(entries):
        parts = []
        for index, entry in enumerate(entries):
            episodes = rows[index]["episode_index"]
            is_used = np.isin(episodes, entry.episodes or episodes)
            is_used &= ~np.isin(episodes, entry.exclude_episodes)
            weight = float(is_used.sum() if entry.weight is None else entry.weight)
            parts.append(({key: values[is_used] for key, values in rows[index].items()}, weight))
        yield _check_against_rows("the mixture", mixture.statistics, parts)
        return
    why = "They depend on frames or steps that only ingest has, so each dataset's stand in."
    yield Skipped("the pooled statistics", why)
    config = settings.without_rules(settings.without_windows(config))
    config = settings.edit_datasets(config, episodes=None, exclude_episodes=())
    for index, table in rows.items():
        single = settings.single_dataset(config, index, **settings.WHOLE_EPISODES)
        streams = {k: stream for k, stream in (config.sample.streams or {}).items() if k in table}
        single = settings.without_validation(settings.replace_streams(single, streams))
        ours = ingest.pooled_statistics(single, QUANTILES)
        yield _check_against_rows(config.mixture.names()[index], ours, [(table, 1)])


def _check_against_rows(name: str, ours: Any, parts: list[tuple[Rows, float]]) -> StatisticsCheck:
    """Pools each dataset's (rows, weight). A dataset counts only in the dimensions that it has."""
    stock: dict[str, dict[str, list[float]]] = {}
    for key in ours.keys() & parts[0][0].keys():
        tables = [(rows[key].reshape(-1, rows[key].shape[-1]), weight) for rows, weight in parts]
        for dim in range(len(ours[key]["mean"])):
            columns = [(table[:, dim], weight) for table, weight in tables if dim < table.shape[1]]
            columns = [part for part in columns if part[1]] or [(c, 1) for c, _ in columns]
            near = {level: ours[key][level][dim] for level in QUANTILES.keys() & ours[key].keys()}
            for statistic, value in _measure(columns or [(np.zeros(1), 1)], near).items():
                stock.setdefault(key, {}).setdefault(statistic, []).append(value)
    return StatisticsCheck(f"{name}, against LeRobot's rows", ours, stock)


def _measure(parts: list[tuple[np.ndarray, float]], near: dict[str, float]) -> dict[str, float]:
    """Computes one dimension's statistics from each dataset's (values, weight).

    A quantile may be anywhere between two neighbouring values, so this takes the closest to `near`.
    """
    values = np.concatenate([part for part, _ in parts])
    weights = np.concatenate([np.full(len(part), weight / len(part)) for part, weight in parts])
    order = np.argsort(values)
    order = order[np.isfinite(values[order])]
    if not len(order):
        return dict.fromkeys(("mean", "std", "min", "max", *near), 0.0)
    values, weights = values[order], weights[order] / weights[order].sum()
    mean = float(weights @ values)
    std = float(np.sqrt(weights @ (values - mean) ** 2))
    statistics = {"mean": mean, "std": std, "min": values[0], "max": values[-1]}
    for name, ours in near.items():
        levels = QUANTILES[name] + weights.max() * np.array([-1, 1])
        ends = np.searchsorted(np.cumsum(weights), levels).clip(max=len(values) - 1)
        statistics[name] = np.clip(ours, *values[ends])
    return statistics


def _read_samples(dataset: Any, ids: list[SampleId]) -> list[dict[str, Any]]:
    """Reads samples of a `LeRobotDataset`, which may hold only some of its episodes."""
    starts = dataset.meta.episodes["dataset_from_index"]
    indices = dataset.hf_dataset.data.column("index").to_numpy()
    wanted = [starts[sample.episode_index] + sample.frame_index for sample in ids]
    return [dataset[int(np.flatnonzero(indices == index)[0])] for index in wanted]


def _collate(samples: list[dict[str, Any]], keys: Collection[str]) -> Batch:
    return dict(torch.utils.data.default_collate([{k: s[k] for k in keys} for s in samples]))
