"""Formats each command's result as text. The functions are named after the commands."""

import math
import shlex
from collections.abc import Iterator

from tqdm import tqdm

from ingest.cli.common import Result
from ingest.errors import counted
from ingest.training.summary import first_few

# The text lists the dimensions of so many datasets, and so many of each stream. The JSON has all.
_MAX_DATASETS, _MAX_DIMENSIONS = 20, 128


def bench(result: Result) -> str:
    waits = result["wait_s"]
    note = " (start-up included: the stream ended early)" if result["includes_start_up"] else ""
    shares = first_few([f"{name} {share:.1%}" for name, share in result["shares"].items()])
    cache = [f"Frame cache  gave {result['cached_share']:.1%} of the frames"]
    if result["cached_share"] and result["passes"] > 1:
        cache[0] += (
            f", in {result['passes']:,.1f} passes over the data. To time decoding, add "
            "loader.frame_cache_gb=0."
        )
    return "\n".join(
        [
            f"Speed        {result['samples_per_s']:,.1f} samples/s{note}",
            f"First batch  {result['first_batch_s']:.1f} s",
            f"Waits        mean {waits['mean']:.4f} s, p99 {waits['p99']:.4f} s, "
            f"longest {waits['max']:.4f} s",
            f"Samples      {result['samples']:,} in {result['seconds']:.2f} s ({shares}); "
            f"{result['skipped']:,} skipped",
            f"Shuffle      {result['episodes_per_batch']:.1f} distinct episodes per batch",
            f"Decoder      {result['decoder'] or 'none, as there are no cameras'}",
            *(cache if result["decoder"] else ()),
            f"Workers      {result['workers'] or 'none, as this process makes the samples'}",
            f"Memory       {_memory(result['memory'], '             ')}",
            "Stages       seconds in the workers, and ms per sample",
            *(
                f"  {stage:<8} {seconds:8.2f} s {result['stage_ms'][stage]:8.3f} ms"
                for stage, seconds in result["stage_s"].items()
            ),
        ]
    )


def describe(result: Result) -> str:
    lines = []
    for number, d in enumerate(result["datasets"]):
        stored, seen = d["stored_frames"], d["times_seen"]
        lines.append(f"{d['name']}: {stored:,} frames stored, {d['version']} at {d['fps']:g} fps")
        counts = {f"dropped by {rule}": count for rule, count in d["dropped"].items()}
        for title, count in (counts | {"kept": d["frames"]}).items():
            lines.append(f"  {title:<24}{count:>13,}{count / stored:>8.1%}")
        lines.append(f"  {'share of samples':<37}{d['share']:>8.1%}")
        mean, least, most = (_times(seen[key]) for key in ("mean", "least", "most"))
        spread = f", from {least} to {most} by its weight" if least != most else ""
        lines.append(f"  A frame is seen {mean} times in train.steps{spread}.")
        if short := d["too_short"]:
            listed = ", ".join(map(str, short[:10])) + (", …" if len(short) > 10 else "")
            lines.append(f"  Episodes too short for a whole window: {len(short):,} ({listed}).")
        lines += [f"  Warning: {warning}" for warning in d["warnings"]]
        if d.get("dimensions") and number < _MAX_DATASETS:
            lines += _dimensions(d)
        elif d.get("dimensions"):
            lines.append("  --json lists its dimensions.")
    lines.append(
        f"\n{result['frames']:,} frames of {counted(result['episodes'], 'episode')}, for a run of "
        f"{result['samples']:,} samples. Each has:"
    )
    for name, shape in result["shapes"].items():
        lines.append(f"  {name}: {result['dtypes'][name]}{f' {list(shape)}' if shape else ''}")
    return "\n".join([*lines, f"\nMemory: {_memory(result['memory'])}"])


def _times(count: float) -> str:
    return f"{count:.2g}" if 0 < count < 0.1 else f"{count:,.2f}"


def _dimensions(dataset: Result) -> Iterator[str]:
    """Yields a table of each dimension's index, name and range, and says what the range is of."""
    read, episodes = dataset["ranges_of"], dataset["episodes"]
    before = f", before its {' and '.join(read['before'])}" if read["before"] else ""
    extent = "all kept frames"
    if read["episodes"] < episodes:
        extent = f"{read['episodes']:,} of its {episodes:,} episodes. Others may reach further"
    yield f"  Dimensions, with their ranges as stored{before}, in {extent}:"
    for stream, dimensions in dataset["dimensions"].items():
        yield f"    {stream}"
        shown = dimensions[:_MAX_DIMENSIONS]
        width = max((len(dimension["name"] or "") for dimension in shown), default=0)
        for index, dimension in enumerate(shown):
            name = dimension["name"] or ""
            yield f"    {index:>5}  {name:<{width}}  {_range(dimension['min'], dimension['max'])}"
        if len(dimensions) > len(shown):
            yield f"    --json lists {len(dimensions) - len(shown):,} more."


def _range(low: float | None, high: float | None) -> str:
    """Formats a range with about four digits of its width, however far it is from 0."""
    if low is None or high is None:
        return "no value was read"
    size = max(abs(low), abs(high))
    digits = (
        4 + max(0, min(13, math.floor(math.log10(size) - math.log10(high - low))))
        if low < high
        else 7
    )
    first, last = (f"{x:,}" if isinstance(x, int) else f"{x:.{digits}g}" for x in (low, high))
    return f"{first:>10} to {last}" if low < high else f"{first:>10}, constant"


def _memory(memory: Result, indent: str = "") -> str:
    sample, block, worker, batches, budget = (
        tqdm.format_sizeof(memory[f"{name}_bytes"], "B", 1024)
        for name in ("sample", "block", "worker", "batches", "budget")
    )
    return (
        f"{sample} per sample, {block} per block of {memory['block_size']:,}, about {worker} per "
        f"worker.\n{indent}With one rank on this machine, the budget of {budget} holds {batches} "
        f"of batches and up to {memory['max_workers']:,} workers."
    )


def prepare(result: Result) -> str:
    lines = []
    for d in result["datasets"]:
        lines.append(
            f"{d['name']}: {counted(d['episodes'], 'episode')}, {d['frames']:,} frames, "
            f"{d['source_bytes'] / 1e6:,.1f} MB -> {d['bytes'] / 1e6:,.1f} MB in {d['path']}"
        )
        for key, sources in d["features"].items():
            notes = [f"from {' + '.join(sources)}"] if sources != [key] else []
            notes += [f"PSNR {d['psnr_db'][key]:.1f} dB"] if key in d["psnr_db"] else []
            lines += [f"  {key}: {', '.join(notes)}"] if notes else []
        lines += [
            f"  It has no {key}, which most of LeRobot's policies need. To choose one, list it in "
            "sample.streams with its source."
            for key in d["lacks"]
        ]
        if d["stale_rows"]:
            lines.append(
                f"  Stale rows: {d['stale_rows']:,}, marked in the columns stale.KEY. ingest "
                "delivers no sample that sees one, but LeRobot's own loader does."
            )
        if d["turned"]:
            lines.append(
                f"  Rotated or flipped: {', '.join(d['turned'])}. A policy that is trained without "
                "the new config needs the robot's frames turned likewise."
            )
    if result["parts_kept"]:
        lines.append(f"{result['parts_kept']} parts were there already.")
    if secrets := result["secrets_left_out"]:
        lines.append(
            f"The new config leaves out the secrets in {', '.join(secrets)}. If it needs them, "
            "give them as overrides or in the environment."
        )
    return "\n".join([*lines, f"Train on it with: ingest train {shlex.quote(result['config'])}"])


def stats(result: Result) -> str:
    lines = []
    for group, found in result["groups"].items():
        lines.append(f"{group}: {found['file']}")
        for name, s in found["norm_stats"].items():
            lines.append(
                f"  {name}: {len(s['mean'])} wide, {s['count']:,} steps of all samples, from "
                f"{min(s['min']):.4g} to {max(s['max']):.4g} over all dimensions"
            )
    if not result["is_configured"]:
        lines.append(f"To use these, set sample.norm_stats to {result['out']}.")
    if not result["normalized"]:
        lines.append("No stream has normalize yet. Set it on those that need it.")
    elif result["is_configured"]:
        lines.append(f"The config normalises {first_few(result['normalized'])} with these.")
    if borrowing := result["borrowing"]:
        lines.append(f"A dataset's own norm_stats takes precedence, in {first_few(borrowing)}.")
    return "\n".join(lines)


def cache(result: Result) -> str:
    lines = [f"Freed {_gigabytes(result['freed_bytes'])}."] if "freed_bytes" in result else []
    if result["folder"] is None:
        return (
            f"Nothing is cached, since {result['problem']}. Set loader.cache_dir to a local disk."
        )
    lines.append(f"Cache folder: {result['folder']}")
    titles = {"frames": "Frames", "remote_files": "Remote files", "tables": "Tables"}
    if result["scans"]["bytes"]:
        titles["scans"] = "Indexes of raw recordings"
    for key, title in titles.items():
        part = result[key]
        lines.append(f"{title}: {_gigabytes(part['bytes'])} of {_gigabytes(part['limit_bytes'])}")
        for entry in part.get("contents", ()):
            size = _gigabytes(entry["bytes"])
            lines.append(f"  {size:>10}  last used {entry['last_used']}  {entry['about']}")
    return "\n".join(lines)


def _gigabytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GB"
