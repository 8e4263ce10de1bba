"""From a dataset's faults to the settings that would make it usable."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ingest.catalog import Member
from ingest.jobs.check.episodes import Fault


def dead_features(member: Member, faults: Sequence[Fault]) -> set[str]:
    """Stored features that fail in every episode. Better to drop those than all the episodes."""
    hits = {(fault.key, fault.episode) for fault in faults if fault.key and not fault.settings}
    counts = Counter(key for key, _ in hits)
    return {key for key, count in counts.items() if count == len(member.selection.rows)}


def looser_settings(member: Member, faults: Sequence[Fault]) -> dict[str, Any]:
    """Timestamp settings for a fault of the recorder. A few bad episodes loosen nothing."""
    curable = [fault for fault in faults if fault.settings]
    if 2 * len({fault.episode for fault in curable}) < len(member.selection.rows):
        return {}
    settings: dict[str, Any] = {}
    if tolerances := [f.settings["tolerance_s"] for f in curable if "tolerance_s" in f.settings]:
        settings["tolerance_s"] = max(tolerances)
    elif all("skip_timestamp_check" in fault.settings for fault in curable):
        settings["skip_timestamp_check"] = True
    if any("align" in fault.settings for fault in curable):
        settings["align"] = "row"
    return settings


def with_settings(member: Member, settings: dict[str, Any]) -> Member:
    config = member.config.model_copy(update=settings)
    inherited = {key: value for key, value in settings.items() if key != "align"}
    return dataclasses.replace(member, config=config, **inherited)
