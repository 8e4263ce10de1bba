"""Drafts the streams of a mixture, and each dataset's sources for them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ingest.config import Config
from ingest.errors import IngestError, abridged
from ingest.jobs.check.guesses.cameras import Camera, match_cameras
from ingest.jobs.init.draft import Draft, as_source, inline
from ingest.jobs.init.orders import align_dimensions
from ingest.jobs.init.survey import ACTIONS, STATE, Survey
from ingest.jobs.init.timing import choose_timing

Chosen = dict[str, dict[str, list[str]]]  # By stream and then by dataset name: the source's keys.
_CAMERAS_PER_MOUNT = 2
_SIDE, _MIN_SIDE = 224, 8  # In pixels. The built-in policy cannot take a smaller picture.
_MAX_ALTERNATIVES = 6
_REASONS = {
    STATE: "the robot's state. Joints come before poses, and a gripper's column is added.",
    ACTIONS: "one action space. Joints come before poses, and absolute before relative values.",
}


def draft_streams(base: Config, surveys: Sequence[Survey]) -> Draft:
    """Returns a config of the surveyed datasets, with streams that all of them can fill."""
    datasets = {survey.name: survey for survey in surveys}
    draft = Draft(base.replace({"mixture.datasets": [s.inventory.entry for s in surveys]}))
    cameras = _assign_cameras({name: s.scene for name, s in datasets.items()}, "scene")
    cameras |= _assign_cameras({name: s.wrist for name, s in datasets.items()}, "wrist")
    chosen = cameras | {
        stream: {name: s.vectors[stream][0] for name, s in datasets.items() if s.vectors[stream]}
        for stream in (STATE, ACTIONS)
    }
    chosen = {stream: holders for stream, holders in chosen.items() if holders}
    for survey in surveys:
        survey.inventory.report.fix = {}
        _explain_dataset(draft, survey, chosen)
    streams = {stream: _place_sources(draft, stream, chosen, datasets) for stream in chosen}
    for stream, holders in chosen.items():
        shapes = {n: datasets[n].inventory.binding_of(keys).shape for n, keys in holders.items()}
        add_settings = _camera_settings if stream in cameras else _vector_settings
        streams[stream] |= add_settings(draft, stream, shapes)
        if absent := [name for name in datasets if name not in holders]:
            streams[stream]["optional"] = True
            text = f"It is zeros, with {stream}_mask false, for {abridged(absent, 6)}."
            draft.comment(("streams", stream, "optional"), text)
    fps, streams[ACTIONS]["horizon"] = choose_timing(draft, surveys)
    draft.config = draft.config.replace({"sample.fps": fps, "sample.streams": streams})
    align_dimensions(draft, [survey.inventory for survey in surveys])
    draft.set_datasets({survey.name: survey.inventory.report.fix for survey in surveys})
    return draft


def _assign_cameras(cameras: Mapping[str, list[str]], mount: str) -> Chosen:
    """Makes streams for one mount after the dataset with most cameras, and matches the rest."""
    views = Counter(view for keys in cameras.values() for view in {_view(key) for key in keys})
    layouts = Counter(tuple(keys) for keys in cameras.values())
    model = max(layouts, key=lambda keys: (min(len(keys), _CAMERAS_PER_MOUNT), layouts[keys]))
    # Fisheye views rank last, and are taken only if there is no other.
    plain = [key for key in model if not Camera.named(key).rank[0]] or list(model)
    examples = sorted(plain, key=lambda key: -views[_view(key)])[:_CAMERAS_PER_MOUNT]
    sides = [Camera.named(key).side for key in examples]
    names = [mount, f"{mount}_2"]
    if mount == "wrist" and set(sides) == {"left", "right"}:
        names = [f"{side}_wrist" for side in sides]
    streams = {name: [key] for name, key in zip(names, examples, strict=False)}
    chosen: Chosen = {stream: {} for stream in streams}
    matches = {keys: match_cameras(streams, keys) for keys in layouts}
    for dataset, keys in cameras.items():
        for stream, key in matches[tuple(keys)].items():
            chosen[stream][dataset] = [key]
    return chosen


def _view(key: str) -> str:
    return Camera.named(key).view


def _used(chosen: Chosen, dataset: str) -> set[str]:
    return {key for holders in chosen.values() for key in holders.get(dataset, ())}


def _place_sources(
    draft: Draft, stream: str, chosen: Chosen, datasets: Mapping[str, Survey]
) -> dict[str, Any]:
    """Returns the stream's usual `source`, and gives the datasets that differ their own.

    A dataset that is to lack the stream may still have the usual key, such as a camera without
    files. That key is renamed, so that it is not read.
    """
    holders = chosen[stream]
    others = [survey for name, survey in datasets.items() if name not in holders]

    def is_safe(keys: Sequence[str]) -> bool:
        return all(
            keys[0] in s.inventory.info.features.keys() - _used(chosen, s.name)
            for s in others
            if _has(s, keys)
        )

    common = Counter(map(tuple, holders.values())).most_common()
    usual = next((list(keys) for keys, _ in common if is_safe(keys)), [stream])
    for name, survey in datasets.items():
        entry, report = survey.inventory.entry, survey.inventory.report
        if name in holders and holders[name] != usual:
            given = report.setting(entry, "sources")
            report.fix["sources"] = given | {stream: given.get(stream, as_source(holders[name]))}
        elif name not in holders and _has(survey, usual):
            hidden = {usual[0]: f"{usual[0]}.unused"}
            report.fix["rename"] = report.setting(entry, "rename") | hidden
            text = f"This keeps the stream {stream} from reading {usual[0]}."
            draft.comment(("datasets", name, "rename"), text)
    return {"source": as_source(usual)}


def _has(survey: Survey, keys: Sequence[str]) -> bool:
    try:
        survey.inventory.binding_of(list(keys))
    except IngestError:
        return False
    return True


def _camera_settings(
    draft: Draft, stream: str, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    kind = "a camera on the wrist" if "wrist" in stream else "a camera that sees the scene"
    draft.guess(("streams", stream), f"{kind}, by its name. A dataset's `sources` can change it.")
    size = [max(_MIN_SIDE, *(shape[axis] for shape in shapes.values())) for axis in (1, 2)]
    stored = abridged(dict.fromkeys(f"{h}×{w}" for _, h, w in shapes.values()), 4)
    draft.guess(
        ("streams", stream, "size"),
        f"[height, width], at most {_SIDE} a side. It is stored as {stored}.",
        ["add `fit: crop` or `fit: stretch`, to fill the picture without black bars"],
    )
    return {"size": size if max(size) <= _SIDE else [_SIDE, _SIDE]}


def _vector_settings(
    draft: Draft, stream: str, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    draft.guess(("streams", stream), _REASONS[stream])
    settings: dict[str, Any] = {"normalize": "zscore"}
    alternatives = ["`quantile`, which outliers do not move, or `minmax`"]
    draft.guess(("streams", stream, "normalize"), "mean 0 and deviation 1.", alternatives)
    if len(set(shapes.values())) > 1:
        widths = {name: (shape or (1,))[-1] for name, shape in shapes.items()}
        settings["pad_to"] = max(widths.values())
        listed = abridged([f"{width} in {name}" for name, width in widths.items()], 6)
        text = f"The width is {listed}. {stream}_dim_mask marks the real dimensions."
        draft.comment(("streams", stream, "pad_to"), text)
    return settings


def _explain_dataset(draft: Draft, survey: Survey, chosen: Chosen) -> None:
    """Comments on a dataset's guesses that have alternatives, and on the features it lacks."""
    inventory, place = survey.inventory, ("datasets", survey.name, "sources")
    for text in filter(None, map(inventory.explain_unreadable, ("rgb", "number"))):
        draft.notify(survey.name, "sources", f"Not used. {text}")
    if survey.vectors[ACTIONS] == survey.vectors[STATE] and ACTIONS not in inventory.entry.sources:
        text = "No column is named like an action, so its actions are the states that follow."
        draft.notify(survey.name, "sources", text)
    used = _used(chosen, survey.name)
    for cameras in (survey.scene, survey.wrist):
        for stream, holders in chosen.items() if cameras[1:] else ():
            if (key := holders.get(survey.name, [""])[0]) in cameras:
                others = [inline(other) for other in cameras if other != key]
                draft.guess(place, f"{stream} is {inline(key)}", [", ".join(others)])
    special = [k for k in inventory.unused("rgb") if k not in {*survey.scene, *survey.wrist}]
    if special := special + inventory.unused("depth"):
        text = f"No stream takes these depth, tactile or other cameras: {', '.join(special)}."
        draft.comment(place, text)
    for stream, options in survey.vectors.items():
        texts = list(dict.fromkeys(inline(as_source(option)) for option in options))
        if texts[1:]:
            draft.guess(place, f"{stream} is {texts[0]}", texts[1 : 1 + _MAX_ALTERNATIVES])
    listed = {key for found in survey.vectors.values() for option in found for key in option}
    if spare := [key for key in inventory.unused("number") if key not in listed | used]:
        draft.comment(place, f"Its other columns of numbers: {abridged(spare, 24)}.")
