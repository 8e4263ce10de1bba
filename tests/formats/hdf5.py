"""Writes HDF5 recordings with h5py, as ALOHA, robomimic, LIBERO and Isaac Lab lay them out.

Each writer takes `frames(episode, length, camera number)`, which returns uint8 [length, H, W, 3],
and by default marks each picture. A state starts with its episode and frame, and so does an action.
Other keywords go to `create_dataset` for the cameras, such as `compression="gzip"`.
"""

import io
import json
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from tests.support import marked_episode, marked_frames


def marked_numbers(episode, length, width):
    """Returns a state and an action of [length, width]."""
    found = marked_episode(episode, length, (), width)
    return found["observation.state"], found["action"]


def marked_depth(episode, length, dtype="uint16"):
    """Returns [length, 32, 96], in which a pixel is 1000 * episode + frame + its column."""
    values = 1000 * episode + np.arange(length)[:, None, None] + np.arange(96)
    return values.repeat(32, 1).astype(dtype)


def jpeg_of(frame, quality=90):
    Image.fromarray(frame).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def write_aloha(
    root,
    lengths,
    cameras=("top",),
    *,
    jpeg=None,
    quality=90,
    frames=marked_frames,
    name="episode_{}.hdf5",
    **storage,
):
    """Writes a file for each episode, and returns the folder.

    `jpeg` is None for raw frames, "padded" for Mobile ALOHA's rows of uint8, "strings" for
    RoboTwin's byte strings of one length, or "variable" for arrays of variable length.
    """
    for episode, length in enumerate(lengths):
        path = Path(root) / name.format(episode)
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.attrs["sim"], file.attrs["compress"] = False, bool(jpeg)
            state, action = marked_numbers(episode, length, 14)
            file["observations/qpos"], file["observations/qvel"] = state, -state
            file["action"] = action
            images = file.create_group("observations/images")
            pictures = {key: frames(episode, length, at) for at, key in enumerate(cameras)}
            if jpeg:
                _write_jpegs(file, images, pictures, jpeg, quality, storage)
                continue
            for key, array in pictures.items():
                images.create_dataset(
                    key, data=array, **{"chunks": (1, *array.shape[1:])} | storage
                )
    return Path(root)


def _write_jpegs(file, images, pictures, form, quality, storage):
    encoded = {key: [jpeg_of(f, quality) for f in array] for key, array in pictures.items()}
    sizes = np.array([[len(data) for data in camera] for camera in encoded.values()])
    for key, camera in encoded.items():
        if form == "variable":
            stored = images.create_dataset(key, (len(camera),), h5py.vlen_dtype("uint8"), **storage)
            for at, data in enumerate(camera):
                stored[at] = np.frombuffer(data, np.uint8)
            continue
        strings = np.array(camera, f"S{sizes.max()}")
        if form == "strings":
            images.create_dataset(key, data=strings, **storage)
        else:
            rows = strings.view(np.uint8).reshape(len(camera), -1)
            images.create_dataset(key, data=rows, **{"chunks": (1, rows.shape[1])} | storage)
    if form == "padded":
        file["compress_len"] = sizes.astype(np.float32)


def write_robomimic(
    path,
    lengths,
    cameras=("agentview_image",),
    *,
    fps=20,
    masks=None,
    first_episode=0,
    frames=marked_frames,
    **storage,
):
    """Writes one file, and returns its path. `masks` has the numbers of the demos in each mask."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        arguments = {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": fps}}
        data.attrs["env_args"], data.attrs["total"] = json.dumps(arguments), sum(lengths)
        for number, length in enumerate(lengths):
            demo, episode = data.create_group(f"demo_{number}"), first_episode + number
            demo.attrs["num_samples"], demo.attrs["model_file"] = length, "<mujoco/>" * 1000
            state, action = marked_numbers(episode, length, 7)
            demo["obs/joint_pos"], demo["actions"] = state.astype(float), action.astype(float)
            demo["states"] = np.zeros((length, 10 + episode))  # The simulator's varies by scene.
            demo["dones"] = (np.arange(length) == length - 1).astype(np.int64)
            demo["rewards"] = demo["dones"][:].astype(float)
            for at, key in enumerate(cameras):
                demo.create_dataset(f"obs/{key}", data=frames(episode, length, at), **storage)
        for mask, numbers in (masks or {}).items():
            file[f"mask/{mask}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return Path(path)


def write_libero(root, tasks, cameras=("agentview_rgb",), *, frames=marked_frames, **storage):
    """Writes a file for each of `tasks`, which maps an instruction to its demos' lengths.

    The pictures are stored upside down. The episodes count through the files, by their names.
    """

    def upside_down(*which):
        return frames(*which)[:, ::-1]

    episode = 0
    for task, lengths in sorted(tasks.items()):
        path = Path(root) / f"{task.replace(' ', '_')}_demo.hdf5"
        write_robomimic(
            path, lengths, cameras, first_episode=episode, frames=upside_down, **storage
        )
        episode += len(lengths)
        with h5py.File(path, "a") as file:
            problem = {"problem_name": "libero_tabletop", "language_instruction": task}
            file["data"].attrs["problem_info"] = json.dumps(problem)
            file["data"].attrs["macros_image_convention"] = "opengl"
            for demo in file["data"].values():
                demo.attrs["init_state"] = demo["states"][0]
    return Path(root)


def write_isaac_lab(path, lengths, cameras=("table_cam",), *, frames=marked_frames):
    """Writes one file, with gzip and at 20 Hz, and returns its path. Odd episodes failed."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        simulation = {"dt": 0.01, "decimation": 5, "render_interval": 2, "num_envs": 1}
        arguments = {"env_name": "Isaac-Stack-Cube-Franka-v0", "type": 2, "sim_args": simulation}
        data.attrs["env_args"], data.attrs["total"] = json.dumps(arguments), sum(lengths)
        for episode, length in enumerate(lengths):
            demo = data.create_group(f"demo_{episode}")
            demo.attrs["num_samples"], demo.attrs["success"] = length, episode % 2 == 0
            state, action = marked_numbers(episode, length, 9)
            arrays = {
                "actions": action,
                "obs/actions": np.roll(action, 1, 0),
                "obs/joint_pos": state,
                "states/articulation/robot/joint_position": state,
                "initial_state/articulation/robot/joint_position": state[:1],
                **{f"obs/{key}": frames(episode, length, at) for at, key in enumerate(cameras)},
            }
            for key, array in arrays.items():
                demo.create_dataset(key, data=array, compression="gzip")
    return Path(path)
