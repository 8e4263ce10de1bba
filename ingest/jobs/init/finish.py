"""Adds what depends on the episodes that passed: the validation split and statistics groups."""

from collections.abc import Hashable

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.split import held_out
from ingest.errors import ConfigError
from ingest.jobs.init.draft import Draft
from ingest.jobs.stats.files import validate_units

_FRACTION = 0.1


def add_validation(draft: Draft, catalog: Catalog) -> None:
    """Holds out a tenth of each dataset's episodes: at least one, but never its only one."""
    place, given = ("mixture", "validation_fraction"), draft.config.mixture
    if "validation_fraction" in given.model_fields_set:
        return
    if all(len(dataset.selection.episode_slots) < 2 for dataset in catalog.datasets):
        draft.comment(place, "Nothing is held out for validation, as no dataset has two episodes.")
        draft.config = draft.config.replace({place: 0.0})
        return
    draft.guess(place, "the share of each dataset's episodes to validate on.", ["0, for none"])
    draft.config, listed = draft.config.replace({place: _FRACTION}), {}
    for dataset, entry in zip(catalog.datasets, draft.config.mixture.datasets, strict=True):
        slots = dataset.selection.episode_slots
        is_held = held_out(dataset.episodes, entry, draft.config.mixture)[slots]
        if entry.validation_episodes is None and (is_held.all() or not is_held.any()):
            episodes = dataset.episodes.index[slots[1:][-1:]].tolist()
            listed[dataset.name] = {"validation_episodes": episodes}
            text = "The fraction would hold out none or all of its episodes."
            text = text if episodes else "Its only episode is for training."
            draft.comment(("datasets", dataset.name, "validation_episodes"), text)
    draft.set_datasets(listed)


def add_groups(draft: Draft, catalog: Catalog) -> None:
    """Lets the datasets of one robot share their statistics, unless their units differ."""
    robots: dict[Hashable, list[DatasetEntry]] = {}
    for dataset in catalog.datasets:
        if not (dataset.config.group or dataset.config.norm_stats) and (robot := _robot(dataset)):
            robots.setdefault(robot, []).append(dataset)
    taken = {name for d in catalog.datasets for name in (d.name, d.config.group)}
    entries, groups = draft.config.mixture.datasets, {}
    for members in (members for members in robots.values() if members[1:]):
        group = str(members[0].info.robot_type or "robot")
        while group in taken:
            group += "-all"
        taken.add(group)
        trial = [entries[member.number].model_copy(update={"group": group}) for member in members]
        try:
            validate_units(draft.config.replace({"mixture.datasets": trial}))
        except ConfigError as error:
            reason = str(error).splitlines()[0]
            text = f"It shares no statistics with the other datasets of its robot. {reason}"
            draft.notify(members[0].name, "group", text)
            continue
        for member in members:
            groups[member.name] = {"group": group}
            reason = "these datasets show one robot, in the same units, so they share statistics."
            draft.guess(("datasets", member.name, "group"), reason, ["no group, to keep its own"])
    draft.set_datasets(groups)


def _robot(dataset: DatasetEntry) -> Hashable:
    """Returns what the datasets of one robot have in common, or None if too little is declared."""
    numbers = {name: b for name, b in dataset.bindings.items() if b.feature.kind == "number"}
    robot_type = str(dataset.info.robot_type or "unknown").lower()
    is_named = all(n and not n.is_generic for b in numbers.values() for n in b.names)
    if robot_type == "unknown" and not is_named:
        return None
    layouts = (
        (name, b.shape, b.names, frozenset(part.feature.key for part in b.parts))
        for name, b in numbers.items()
    )
    return robot_type, dataset.config.transform, *layouts
