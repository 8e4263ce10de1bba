"""What `--ingest.verify` compares for LeRobot: one dataset, or each dataset of a mixture."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import Batch, TrainerLoader
from ingest.trainers.lerobot import data as lerobot_data
from ingest.trainers.lerobot import policies as lerobot_policies
from ingest.trainers.lerobot import releases as lerobot_releases
from ingest.trainers.lerobot import statistics as lerobot_statistics
from ingest.trainers.lerobot.data import Mixture
from ingest.trainers.lerobot.robots import Stream, streams_of
from ingest.trainers.options import Options
from ingest.trainers.verify import Check, Place, Samples, Skipped, Statistics, alone, first_line

_OF_EVERY_SAMPLE = "task", "index", "episode_index", "frame_index", "timestamp"
_LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_CHOOSING = {"weight", "episodes", "exclude_episodes", "validation_episodes", "frame_ranges"}
_CHOOSING |= {"drop_first", "drop_last"}
_NOT_STOCK = ["hook", "transforms", "transform", "inverse_transform", "camera_lag", "prompts"]
_NOT_STOCK += ["poses", "delta", "delta_dims"]
Rows = dict[str, np.ndarray]  # By stream, one row for each frame.


class _UnreadableError(Exception):
    """Says why LeRobot cannot read a dataset."""


def cameras_of(cfg: Any, meta: Any) -> list[str]:
    """Lists the cameras that the policy takes, and any that it needs but the data lacks."""
    policy, unused = cfg.trainable_config, lerobot_policies.unused_cameras(cfg, meta)
    taken = [key for key in meta.camera_keys if key not in unused]
    may_lack_some = taken and hasattr(policy, "empty_cameras")
    if policy.type not in lerobot_policies.READ_LISTED_CAMERAS or may_lack_some:
        return taken
    given = {cfg.rename_map.get(key, key) for key in taken}
    listed = (policy.input_features or {}).items()
    return taken + [key for key, own in listed if own.type == "VISUAL" and key not in given]


def one_dataset(config: ingest.Config, dataset: Any, stock_statistics: Any) -> Iterator[Check]:
    """`stock_statistics` are those that LeRobot gave the dataset, before we could change them."""
    ours = lerobot_data.loader_for(config, dataset, rank=0, world_size=1)
    unused = set(dataset.meta.features) - set(ingest.describe(config)["shapes"])
    language = {key for key in unused if dataset.meta.features[key]["dtype"] == "language"}
    unused -= language
    unused |= {f"{key}_is_pad" for key in unused & set(dataset.delta_timestamps or ())}
    read = _Reader(dataset)

    def as_text(batch: Batch) -> Batch:
        return batch | {key: [*map(repr, batch[key])] for key in language & batch.keys()}

    def stock_batch(places: list[Place]) -> Batch:
        samples = read(places)
        lists = {key: [sample[key] for sample in samples] for key in language & samples[0].keys()}
        return _collated(samples, samples[0].keys() - unused - language) | as_text(lists)

    ours = TrainerLoader(ours.loader, _then(ours.convert, as_text))
    left_out = dict.fromkeys(unused, "the policy does not use them")
    yield Samples(dataset.repo_id, ours, stock_batch, left_out)
    used = {key: own for key, own in (stock_statistics or {}).items() if key not in unused}
    yield Statistics(f"{dataset.repo_id}, against its meta/stats.json", dataset.meta.stats, used)


def each_dataset(
    cfg: Any, config: ingest.Config, mixture: Mixture, options: Options
) -> Iterator[Check]:
    """The stock samples get the config's renaming, selecting, rescaling, padding and resizing."""
    config, switched_off = _comparable(config)
    if switched_off:
        yield Skipped(", ".join(switched_off), "The stock loader has no such step, so ours is off.")
    described = ingest.describe(config)
    padding = {k: lerobot_statistics.padding(k, own) for k, own in mixture.statistics.items()}
    rows: dict[int, Rows] = {}
    for number, about in enumerate(described["datasets"]):
        keys = [key for key in described["streams"] if key not in about["absent"]]
        streams = streams_of(config, number, keys, padding)
        try:
            stock = _Member(cfg, config, number, about, streams)
        except Exception as error:  # LeRobot fails in many ways on what it cannot read.
            reason = error if isinstance(error, _UnreadableError) else first_line(error)
            yield Skipped(about["name"], f"The stock loader cannot read it: {reason}")
            continue
        ours = lerobot_data.loader_for(alone(config, number), mixture, rank=0, world_size=1)
        yield stock.samples(ours, described["dtypes"])
        rows[number] = stock.rows([key for key in stock.streams if key in mixture.statistics])
    given = settings.base_config(options, None, cfg.batch_size, cfg.seed).mixture
    chooses = config.mixture.has_validation or any(
        d.drop_first or d.drop_last or d.frame_ranges or given.rules(d) for d in given.datasets
    )
    is_plain = not (chooses or set(switched_off) - {"prompts"} or cfg.resume)
    yield from _statistics(config, mixture, rows, is_plain)


def _comparable(config: ingest.Config) -> tuple[ingest.Config, list[str]]:
    """Switches off what changes a sample and has no stock counterpart, and names those settings."""
    tree = settings.as_tree(config)
    sections = [tree["sample"], *tree["sample"]["streams"].values(), *tree["mixture"]["datasets"]]
    off = [name for name in _NOT_STOCK for section in sections if section.pop(name, None)]
    return ingest.parse_config(tree), list(dict.fromkeys(off))


class _Member:
    """One dataset of a mixture, read by LeRobot."""

    def __init__(
        self,
        cfg: Any,
        config: ingest.Config,
        number: int,
        about: Mapping[str, Any],
        streams: Mapping[str, Stream],
    ) -> None:
        entry, self._name = config.mixture.datasets[number], about["name"]
        if entry.format or about["version"] != "v3.0":
            raise _UnreadableError(f"its format is {entry.format or about['version']}.")
        rate = config.sample.fps
        ratio = about["fps"] / rate if isinstance(rate, float) else 1
        self._windows = {key: own.window for key, own in (config.sample.streams or {}).items()}
        seconds: dict[str, list[float]] = {}
        self.streams: dict[str, Stream] = {}
        self._left_out = dict.fromkeys(about["absent"], "this dataset lacks them")
        for key, stream in streams.items():
            own = [round(step * ratio) / about["fps"] for step in self._windows[key] or ()]
            if any(source not in about["features"] for source, _ in stream.sources):
                self._left_out[key] = "LeRobot has no such feature"
            elif any(seconds.setdefault(source, own) != own for source, _ in stream.sources):
                self._left_out[key] = "LeRobot gives a feature only one window"
            elif entry.align == "row" and len(stream.shapes[0]) == 3:
                self._left_out[key] = "LeRobot finds frames by time, and not by row"
            else:
                self.streams[key] = stream
        tolerance = config.mixture.tolerance_s if entry.tolerance_s is None else entry.tolerance_s
        windows = {key: own for key, own in seconds.items() if own}
        self._dataset = _open(cfg, entry.path, about["commit"], windows or None, tolerance)
        self._read = _Reader(self._dataset)

    def samples(self, ours: TrainerLoader, dtypes: Mapping[str, str]) -> Samples:
        windowed = [key for key in self.streams if self._windows[key]]
        keys = [*_OF_EVERY_SAMPLE, *self.streams, *(f"{key}_is_pad" for key in windowed)]
        sources = {key: [source for source, _ in own.sources] for key, own in self.streams.items()}
        stored = {*_OF_EVERY_SAMPLE, *(source for own in sources.values() for source in own)}
        stored |= {f"{sources[key][0]}_is_pad" for key in windowed}

        def stock_batch(places: list[Place]) -> Batch:
            batch = _collated(self._read(places), stored)
            made = {key: batch[key] for key in _OF_EVERY_SAMPLE}
            made |= {f"{key}_is_pad": batch[f"{sources[key][0]}_is_pad"] for key in windowed}
            for key, stream in self.streams.items():
                made[key] = self._as_delivered(stream.apply(batch), key, dtypes[key])
            return made

        convert = _then(ours.convert, lambda batch: {k: batch[k] for k in keys if k in batch})
        return Samples(self._name, TrainerLoader(ours.loader, convert), stock_batch, self._left_out)

    def _as_delivered(self, values: Any, key: str, dtype: str) -> Any:
        """A mixture has one type for each stream, and shows all its cameras as videos."""
        if not isinstance(values, torch.Tensor):
            return values
        if self.streams[key].sources[0][0] not in self._dataset.meta.camera_keys:
            return values.to(getattr(torch, dtype))
        values = values[:, 0] if values.shape[1:-3] == (1,) else values
        is_scaled = dtype == "uint8" and values.is_floating_point()
        wants_bytes = is_scaled and lerobot_releases.takes_bytes()
        return (values * 255).round().to(torch.uint8) if wants_bytes else values

    def rows(self, keys: list[str]) -> Rows:
        """All rows of some streams, without padding."""
        table = self._dataset.hf_dataset.with_format("numpy")
        found = {"episode_index": np.asarray(table["episode_index"][:])}
        for key in keys:
            own = self.streams[key]
            stored = {s: torch.from_numpy(np.asarray(table[s][:])) for s, _ in own.sources}
            values = own.apply(stored).double().numpy()
            found[key] = values.reshape(-1, *values.shape[1:] or (1,))[..., : own.width]
        return found


def _open(cfg: Any, path: str, commit: str | None, windows: Any, tolerance_s: float) -> Any:
    from lerobot.datasets.factory import LeRobotDataset

    if path.startswith("hf://"):
        repo_id = path.removeprefix("hf://").removeprefix("datasets/").partition("@")[0]
        print(f"LeRobot downloads {repo_id}, as it would to train on it.", flush=True)
        where = {"repo_id": repo_id, "revision": commit}
    elif Path(path).is_dir():
        # No repository can have this name, so LeRobot cannot download into the user's folder.
        where = {"repo_id": "a local folder", "root": path}
    else:
        raise _UnreadableError("it is neither a folder nor on the Hub.")
    as_bytes = {"return_uint8": True} if lerobot_releases.takes_bytes() else {}
    backend = cfg.dataset.video_backend
    return LeRobotDataset(
        **where,
        **as_bytes,
        delta_timestamps=windows,
        tolerance_s=tolerance_s,
        video_backend=backend,
    )


def _statistics(
    config: ingest.Config, mixture: Mixture, rows: Mapping[int, Rows], is_plain: bool
) -> Iterator[Check]:
    """Compares the run's own statistics if LeRobot's rows determine them, else each dataset's."""
    entries = config.mixture.datasets
    wanted = {"episode_index", *mixture.statistics}
    if is_plain and sum(own.keys() == wanted for own in rows.values()) == len(entries):
        parts = []
        for number, entry in enumerate(entries):
            episodes = rows[number]["episode_index"]
            is_used = np.isin(episodes, entry.episodes or episodes)
            is_used &= ~np.isin(episodes, entry.exclude_episodes)
            weight = float(is_used.sum() if entry.weight is None else entry.weight)
            parts.append(({key: own[is_used] for key, own in rows[number].items()}, weight))
        yield _against_rows("the mixture", mixture.statistics, parts)
        return
    why = "They depend on frames or steps that only ingest has, so each dataset's stand in."
    yield Skipped("the pooled statistics", why)
    for number, own in rows.items():
        tree = settings.as_tree(settings.without_windows(config))
        streams = {key: stream for key, stream in tree["sample"]["streams"].items() if key in own}
        whole = {k: v for k, v in tree["mixture"]["datasets"][number].items() if k not in _CHOOSING}
        for setting in {"sources", "rescale"} & whole.keys():
            whole[setting] = {k: v for k, v in whole[setting].items() if k in streams}
        tree["sample"]["streams"] = streams
        tree["mixture"] |= {"datasets": [whole], "validation_fraction": 0}
        tree["mixture"] = settings.without_rules(tree["mixture"])
        ours = ingest.pooled_statistics(ingest.parse_config(tree), _LEVELS)
        yield _against_rows(config.mixture.names()[number], ours, [(own, 1)])


def _against_rows(name: str, ours: Any, parts: list[tuple[Rows, float]]) -> Statistics:
    """Each part has its share of the weight, and counts only for the dimensions that it has."""
    stock: dict[str, dict[str, list[float]]] = {}
    for key in ours.keys() & parts[0][0].keys():
        tables = [(rows[key].reshape(-1, rows[key].shape[-1]), weight) for rows, weight in parts]
        for at in range(len(ours[key]["mean"])):
            have = [(own[:, at], weight) for own, weight in tables if at < own.shape[1]]
            have = [part for part in have if part[1]] or [(own, 1) for own, _ in have]
            near = {level: ours[key][level][at] for level in _LEVELS.keys() & ours[key].keys()}
            for statistic, value in _measured(have or [(np.zeros(1), 1)], near).items():
                stock.setdefault(key, {}).setdefault(statistic, []).append(value)
    return Statistics(f"{name}, against LeRobot's rows", ours, stock)


def _measured(parts: list[tuple[np.ndarray, float]], near: dict[str, float]) -> dict[str, float]:
    """A quantile may be anywhere between two neighbouring rows. This takes the nearest to ours."""
    values = np.concatenate([own for own, _ in parts])
    weights = np.concatenate([np.full(len(own), weight / len(own)) for own, weight in parts])
    order = np.argsort(values)
    order = order[np.isfinite(values[order])]
    if not len(order):
        return dict.fromkeys(("mean", "std", "min", "max", *near), 0.0)
    values, weights = values[order], weights[order] / weights[order].sum()
    mean = float(weights @ values)
    std = float(np.sqrt(weights @ (values - mean) ** 2))
    found = {"mean": mean, "std": std, "min": values[0], "max": values[-1]}
    for name, ours in near.items():
        ends = np.searchsorted(
            np.cumsum(weights), _LEVELS[name] + weights.max() * np.array([-1, 1])
        )
        found[name] = np.clip(ours, *values[ends.clip(max=len(values) - 1)])
    return found


class _Reader:
    """Reads a `LeRobotDataset`, which may hold only some episodes, by episode and frame."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._starts = dataset, dataset.meta.episodes["dataset_from_index"]
        self._indices = dataset.hf_dataset.data.column("index").to_numpy()

    def __call__(self, places: list[Place]) -> list[dict[str, Any]]:
        wanted = [self._starts[place.episode_index] + place.frame_index for place in places]
        return [self._dataset[int(np.flatnonzero(self._indices == own)[0])] for own in wanted]


def _collated(samples: list[dict[str, Any]], keys: Collection[str]) -> Batch:
    batch: Batch = torch.utils.data.default_collate([{k: own[k] for k in keys} for own in samples])
    return batch


def _then(first: Callable[[Batch], Batch], last: Callable[[Batch], Batch]) -> Any:
    return lambda batch: last(first(batch))
