"""Formats each command's result as text. The functions are named after the commands."""

import shlex

from tqdm import tqdm

from ingest.cli.common import Result


def bench(result: Result) -> str:
    waits, samples = result["wait_s"], max(result["samples"], 1)
    note = " (start-up included: the stream ended early)" if result["includes_start_up"] else ""
    shares = ", ".join(f"{name} {share:.1%}" for name, share in list(result["shares"].items())[:8])
    return "\n".join(
        [
            f"Speed        {result['samples_per_s']:,.0f} samples/s{note}",
            f"First batch  {result['first_batch_s']:.1f} s",
            f"Waits        mean {waits['mean']:.3f} s, p99 {waits['p99']:.3f} s, "
            f"longest {waits['max']:.3f} s",
            f"Samples      {result['samples']:,} ({shares}); {result['skipped']:,} skipped",
            f"Shuffle      {result['episodes_per_batch']:.1f} distinct episodes per batch",
            f"Decoder      {result['decoder'] or 'none, as there are no cameras'}",
            f"Frame cache  gave {result['cached_share']:.0%} of the frames",
            f"Workers      {result['workers'] or 'none, as this process makes the samples'}",
            f"Memory       {_memory(result['memory'], '             ')}",
            "Stages       seconds in the workers, and ms per sample",
            *(
                f"  {stage:<8} {seconds:8.2f} s {1000 * seconds / samples:8.3f} ms"
                for stage, seconds in result["stage_s"].items()
            ),
        ]
    )


def describe(result: Result) -> str:
    lines = []
    for d in result["datasets"]:
        stored, seen = d["stored_frames"], d["times_seen"]
        lines.append(f"{d['name']}: {stored:,} frames stored, {d['version']} at {d['fps']:g} fps")
        counts = {f"dropped by {rule}": count for rule, count in d["dropped"].items()}
        for title, count in (counts | {"kept": d["frames"]}).items():
            lines.append(f"  {title:<24}{count:>13,}{count / stored:>8.1%}")
        lines.append(f"  {'share of samples':<37}{d['share']:>8.1%}")
        spread = f", from {seen['least']:,.2f} to {seen['most']:,.2f} by its weight"
        lines.append(
            f"  A frame is seen {seen['mean']:,.2f} times in train.steps"
            f"{spread if seen['least'] < seen['most'] else ''}."
        )
        if short := d["too_short"]:
            listed = ", ".join(map(str, short[:10])) + (", …" if len(short) > 10 else "")
            lines.append(f"  Episodes too short for a whole window: {len(short):,} ({listed}).")
        lines += [f"  Warning: {warning}" for warning in d["warnings"]]
    lines.append(
        f"\n{result['frames']:,} frames of {result['episodes']:,} episodes, for a run of "
        f"{result['samples']:,} samples. Each has:"
    )
    for name, shape in result["shapes"].items():
        lines.append(f"  {name}: {result['dtypes'][name]}{f' {list(shape)}' if shape else ''}")
    return "\n".join([*lines, f"\nMemory: {_memory(result['memory'])}"])


def _memory(memory: Result, indent: str = "") -> str:
    sample, block, worker, batches, budget = (
        tqdm.format_sizeof(memory[f"{name}_bytes"], "B", 1024)
        for name in ("sample", "block", "worker", "batches", "budget")
    )
    return (
        f"{sample} per sample, {block} per block of {memory['block_size']:,}, {worker} per worker."
        f"\n{indent}The budget of {budget} holds {batches} of batches and up to "
        f"{memory['max_workers']:,} workers."
    )


def prepare(result: Result) -> str:
    lines = []
    for d in result["datasets"]:
        lines.append(
            f"{d['name']}: {d['episodes']:,} episodes, {d['frames']:,} frames, "
            f"{d['source_bytes'] / 1e6:,.1f} MB -> {d['bytes'] / 1e6:,.1f} MB"
        )
        lines += [f"  {key}: PSNR {value:.1f} dB" for key, value in d["psnr_db"].items()]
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
                f"  {name}: {len(s['mean'])} wide, {s['count']:,} steps, "
                f"from {min(s['min']):.4g} to {max(s['max']):.4g}"
            )
    use = f"Set sample.norm_stats to {result['out']}, and normalize on the streams that need it."
    return "\n".join([*lines, use])


def cache(result: Result) -> str:
    lines = [f"Freed {_gigabytes(result['freed_bytes'])}."] if "freed_bytes" in result else []
    if result["folder"] is None:
        return (
            f"Nothing is cached, since {result['problem']}. Set loader.cache_dir to a local disk."
        )
    lines.append(f"Cache folder: {result['folder']}")
    titles = {"frames": "Frames", "remote_files": "Remote files", "tables": "Tables"}
    for key, title in titles.items():
        part = result[key]
        lines.append(f"{title}: {_gigabytes(part['bytes'])} of {_gigabytes(part['limit_bytes'])}")
        for entry in part.get("contents", ()):
            size = _gigabytes(entry["bytes"])
            lines.append(f"  {size:>10}  last used {entry['last_used']}  {entry['about']}")
    return "\n".join(lines)


def _gigabytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GB"
