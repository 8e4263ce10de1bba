"""Evaluates a dataset's rules once per node, and caches the results on its disk."""

import json
from dataclasses import asdict, dataclass

import pyarrow as pa

from ingest.arrays import Ints
from ingest.catalog.curation.cancellation import raise_if_cancelled
from ingest.catalog.curation.expression import Expression, engine_version
from ingest.catalog.curation.scan import IDLE, UNREADABLE, Columns, Scan
from ingest.catalog.resolver import FeatureResolver
from ingest.config import Config
from ingest.datasets.source import DatasetSource
from ingest.storage.cache.tables import DiskCache

# Increase this with any change to parsing or to a rule's result, which invalidates the cache.
_REVISION = 4


@dataclass(frozen=True)
class RuleResults:
    """The rules' results for every frame of some episodes, which are concatenated."""

    episode_slots: Ints
    by_rule: Columns  # Whether the rule keeps each frame or, for `frame_weight`, its weight.


def evaluate_rules(
    config: Config,
    source: DatasetSource,
    resolver: FeatureResolver,
    slots: Ints,
    *,
    as_float32: bool = False,
) -> RuleResults | None:
    """Evaluates the rules on these episodes, or loads the results. Returns None without rules.

    With `as_float32`, expressions see float64 columns rounded to float32.
    """
    if not (rules := config.mixture.rules(source.config)) or not len(slots):
        return None
    disk = resolver.extras.files.disk
    expressions = [_parse_cached(disk, name, text) for name, text in rules.items() if name != IDLE]
    scan = Scan(config, source, resolver, expressions, slots, as_float32)
    if (digest := scan.digest(_REVISION, rules)) is None:
        table = pa.table(scan.run())
    elif (table := disk.find(key := f"marks|{digest}")) is None:
        with disk.lease(key, raise_if_cancelled):  # A node's other ranks wait, and then find it.
            if (table := disk.find(key)) is None:
                table = pa.table(scan.run())
                if UNREADABLE not in table.column_names:
                    disk.put(key, table)
    return RuleResults(slots, {name: table[name].to_numpy() for name in table.column_names})


def _parse_cached(disk: DiskCache, setting: str, text: str) -> Expression:
    """Parses an expression, unless this node has done so before."""
    key = f"expression|{_REVISION}|{engine_version()}|{setting}|{text}"
    if (table := disk.find(key)) is not None:
        return Expression(**json.loads(table["json"][0].as_py()))
    from ingest.catalog.curation.parsing import parse  # Imported late, as it loads DuckDB.

    expression = parse(setting, text)
    disk.put(key, pa.table({"json": [json.dumps(asdict(expression))]}))
    return expression
