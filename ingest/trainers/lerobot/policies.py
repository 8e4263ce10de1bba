"""What LeRobot's policies read from a batch, and what they cannot be given."""

from collections.abc import Collection, Mapping
from typing import Any

import ingest
from ingest.trainers.launcher import refuse

# These read only the cameras in `input_features`. Other policies rewrite that field, keep another
# list, or take whichever are in the batch, and so might any new policy.
READ_LISTED_CAMERAS = {
    *("act", "diffusion", "multi_task_dit", "tdmpc", "vqbet"),
    *("pi0", "pi0_fast", "pi05", "smolvla", "xvla"),
}
_READ_RATE = {"cosmos3_edge", "cosmos3_nano", "lawam"}  # The dataset's fps is one of their inputs.
_MASK_CAMERAS = {"smolvla"}  # Per sample. Other policies can lack a camera only in a whole batch.
_LANGUAGE_COLUMNS = {"language_persistent", "language_events"}


def dropped_frames(cfg: Any) -> dict[str, int]:
    """Returns a dataset's settings for the frames at which the policy starts no sample."""
    return {
        "drop_first": getattr(cfg.trainable_config, "drop_n_first_frames", 0),
        "drop_last": getattr(cfg.trainable_config, "drop_n_last_frames", 0),
    }


def unused_cameras(cfg: Any, meta: Any) -> set[str]:
    """Lists the cameras that the policy is known not to take."""
    policy = cfg.trainable_config
    if policy.type not in READ_LISTED_CAMERAS or not policy.input_features:
        return set()
    return {k for k in meta.camera_keys if cfg.rename_map.get(k, k) not in policy.input_features}


def unread_features(cfg: Any, keys: Collection[str]) -> set[str]:
    """Lists the features that LeRobot puts in a batch, but whose numbers no policy reads."""
    read = {"action", "observation.state", "observation.environment_state"}
    read |= {"next.reward"} if cfg.is_reward_model_training else set()
    read |= {k for k, f in (cfg.trainable_config.input_features or {}).items() if f.type == "ENV"}
    return {key for key in keys if cfg.rename_map.get(key, key) not in read}


def camera_masks(cfg: Any, meta: Any, absent: Mapping[str, str]) -> dict[str, str]:
    """Returns the key under which the policy reads the mask of each camera that a dataset lacks.

    Args:
        cfg: LeRobot's training config.
        meta: The mixture's metadata.
        absent: By stream, the name of a dataset that lacks it.

    Raises:
        ConfigError: The policy would take the zeros of an absent stream for data.
    """
    kind, masks = cfg.trainable_config.type, {}
    ignored = unused_cameras(cfg, meta) | (unread_features(cfg, absent) - set(meta.camera_keys))
    for key in (key for key in absent if key not in ignored):
        is_camera = key in meta.camera_keys
        if not (is_camera and kind in _MASK_CAMERAS):
            raise ingest.ConfigError(
                f"The dataset {absent[key]!r} lacks {key!r}, and the policy {kind!r} cannot mask "
                f"it in some samples, so it would train on {'black' if is_camera else 'zeros'}. "
                f"Give that dataset `sources: {{{key}: ANOTHER_KEY}}`, or remove the stream"
                + (f", or train {' or '.join(_MASK_CAMERAS)}." if is_camera else ".")
            )
        # In LeRobot 0.4.4, `--rename_map` renames a camera but not its mask.
        renamed = cfg.rename_map.get(key, key)
        masks[key] = f"{key if renamed in cfg.rename_map else renamed}_padding_mask"
    return masks


def require_mixture_support(cfg: Any, datasets: list[dict[str, Any]], fps: object) -> None:
    """Refuses what the policy can do only on one dataset. `datasets` are from `describe`."""
    policy = cfg.trainable_config
    refuse(
        {
            "--sample_weighting": cfg.sample_weighting is not None,
            "--reward_model": cfg.is_reward_model_training,
            "--policy.use_relative_actions": getattr(policy, "use_relative_actions", False),
        },
        "It needs files of one LeRobot dataset. Use it without --ingest.config.",
    )
    fits_tokenizer = getattr(policy, "auto_fit_fast_tokenizer", False) and getattr(
        policy, "enable_fast_action_loss", True
    )
    refuse(
        {f"the policy {policy.type!r} with a mixture": fits_tokenizer},
        "It fits its action tokenizer on the files of one LeRobot dataset. Give it a fitted "
        "--policy.action_tokenizer_name and --policy.auto_fit_fast_tokenizer=false.",
    )
    is_on = getattr(policy, "use_language_recipe", True) or getattr(policy, "recipe_path", None)
    has_recipe = is_on and getattr(policy, "recipe", None) is not None
    with_language = [d["name"] for d in datasets if _LANGUAGE_COLUMNS & {*d["features"]}]
    refuse(
        {f"the language recipe of the policy {policy.type!r}": has_recipe and with_language},
        f"It would read the language columns of {with_language}, which a mixture does not "
        "deliver. Train on such a dataset without --ingest.config.",
    )
    rates = sorted({float(dataset["fps"]) for dataset in datasets})
    has_several_rates = len(rates) > 1 and not isinstance(fps, float)
    needs_resampling = has_several_rates and policy.type in _READ_RATE
    refuse(
        {f"the policy {policy.type!r} with datasets at {rates} fps": needs_resampling},
        "It takes one rate for all samples. Set sample.fps to a rate in Hz.",
    )
