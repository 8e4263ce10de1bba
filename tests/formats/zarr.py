"""Writes replay buffers with zarr 2 or 3, as Diffusion Policy and UMI lay them out.

Each writer takes `frames(episode, length, camera number)`, which returns uint8 [length, H, W, 3],
and by default marks each picture. A state starts with its episode and frame, and so does an action.
"""

import shutil
import zipfile
from pathlib import Path

import numcodecs
import numpy as np
import zarr

from tests.support import marked_episode, marked_frames

HAS_V3 = not zarr.__version__.startswith("2.")
BLOSC = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE)  # Diffusion Policy's, for disks.


def add_array(root, key, values, chunks=None, compressor=BLOSC, **options):
    """Writes or replaces an array, in the buffer's version. Version 3 has zarr's default codecs."""
    shutil.rmtree(Path(root) / key, ignore_errors=True)
    group, chunks = zarr.open_group(str(root), mode="r+"), chunks or max(1, len(values))
    chunks = chunks if isinstance(chunks, tuple) else (chunks, *values.shape[1:])
    options = {"shape": values.shape, "dtype": values.dtype, "chunks": chunks} | options
    if not HAS_V3:
        array = group.create_dataset(key, compressor=compressor, **options)
    else:  # The real writers use zarr 2, which stores every chunk.
        defaults = {"compressors": compressor} if group.metadata.zarr_format == 2 else {}
        defaults["config"] = {"write_empty_chunks": True}
        array = group.create_array(key, **defaults | options)
    array[...] = values


def write_arrays(root, lengths, arrays, chunk=None, version=2):
    """Writes a buffer of these arrays, in chunks of `chunk` rows, and returns its path."""
    group = zarr.open_group(str(root), mode="w", **{"zarr_format": version} if HAS_V3 else {})
    group.create_group("data"), group.create_group("meta")
    add_array(root, "meta/episode_ends", np.cumsum(lengths), compressor=None)
    for key, values in arrays.items():
        add_array(root, f"data/{key}", values, chunk)
    return Path(root)


def joined_frames(lengths, camera=0, frames=marked_frames):
    return np.concatenate([frames(e, length, camera) for e, length in enumerate(lengths)])


def joined_numbers(lengths, width):
    """Returns all episodes' states and actions."""
    episodes = [marked_episode(e, length, (), width) for e, length in enumerate(lengths)]
    return [np.concatenate([e[key] for e in episodes]) for key in ("observation.state", "action")]


def write_diffusion_policy(
    root,
    lengths,
    cameras=("img",),
    *,
    chunk=16,
    dtype="uint8",
    version=2,
    frames=marked_frames,
    **storage,
):
    """Writes `state`, `action` and the cameras. PushT's `dtype` is float32, in 0 to 255.

    Other keywords go to `add_array` for the cameras, such as `compressor` or `shards`.
    """
    state, action = joined_numbers(lengths, 5)
    write_arrays(root, lengths, {"state": state, "action": action}, chunk, version)
    for at, key in enumerate(cameras):
        pictures = joined_frames(lengths, at, frames).astype(dtype)
        add_array(root, f"data/{key}", pictures, **{"chunks": chunk} | storage)
    return Path(root)


def write_umi(path, lengths, cameras=("camera0_rgb",), *, level=99, frames=marked_frames):
    """Writes a zip file, with a JPEG XL chunk for each frame, and returns its path."""
    from imagecodecs.numcodecs import Jpegxl

    numcodecs.register_codec(Jpegxl)
    folder, (state, _) = Path(f"{path}.unzipped"), joined_numbers(lengths, 7)
    parts = {"eef_pos": state[:, :3], "eef_rot_axis_angle": state[:, 3:6]}
    parts["gripper_width"] = state[:, 6:]
    write_arrays(folder, lengths, {f"robot0_{key}": values for key, values in parts.items()})
    codec = Jpegxl(level=level, lossless=False, effort=3, numthreads=1)
    for at, key in enumerate(cameras):
        add_array(folder, f"data/{key}", joined_frames(lengths, at, frames), 1, codec)
    zipped(folder, path)
    shutil.rmtree(folder)
    return Path(path)


def zipped(root, path, prefix="", compression=zipfile.ZIP_STORED):
    """Zips a folder, by default as zarr's `ZipStore` does, and returns the zip file's path."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(Path(root).rglob("*")):
            if file.is_file():
                archive.write(file, f"{prefix}{file.relative_to(root)}")
    return Path(path)
