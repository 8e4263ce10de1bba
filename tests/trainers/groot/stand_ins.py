"""GR00T's configs, with only what the launcher reads, and datasets in its layout."""

import json
from types import SimpleNamespace

TAG, TEXT = "new_embodiment", "annotation.human.task"


def with_modality(root, cameras=("top", "side")):
    """For a dataset of the `robot` fixture, in which `place` is the episode and the frame."""
    slices = {"place": {"start": 0, "end": 2}, "arm": {"start": 2, "end": 4}}
    stored = zip(cameras, ("top", "side"), strict=True)
    modality = {
        "state": slices,
        "action": slices,
        "video": {name: {"original_key": f"observation.images.{key}"} for name, key in stored},
        "annotation": {"human.task": {"original_key": "task_index"}},
    }
    (root / "meta/modality.json").write_text(json.dumps(modality))
    return root


def action_config(rep, kind="non_eef", form="default"):
    rep, kind, form = (SimpleNamespace(value=value) for value in (rep, kind, form))
    return SimpleNamespace(rep=rep, type=kind, format=form, state_key=None)


def groot_config(*roots, alpha=None):
    def modality(steps, keys, **more):
        return SimpleNamespace(delta_indices=steps, modality_keys=keys, **more)

    actions = [action_config("absolute"), action_config("relative")]
    modalities = {
        "video": modality([-2, 0], ["top", "side"]),
        "state": modality([0], ["place", "arm"]),
        "action": modality([0, 1, 2, 3], ["place", "arm"], action_configs=actions),
        "language": modality([0], [TEXT]),
    }
    data = SimpleNamespace(
        datasets=[SimpleNamespace(dataset_paths=list(map(str, roots)), embodiment_tag=TAG)],
        modality_configs={TAG: modalities},
        seed=0,
        shard_size=32,
        episode_sampling_rate=0.1,
        ds_weights_alpha=alpha,
        override_pretraining_statistics=True,
    )
    training = SimpleNamespace(global_batch_size=4, num_gpus=1)
    return SimpleNamespace(data=data, training=training, validate=lambda: None)
