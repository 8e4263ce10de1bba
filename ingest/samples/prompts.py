"""Replaces a sample's task by one of its paraphrases."""

from collections.abc import Sequence

import numpy as np

from ingest.hashing import below, hash64, text_key
from ingest.plan.plan import Samples
from ingest.samples.read.reader import EpisodeSlice


def paraphrase(episode_slices: Sequence[EpisodeSlice], samples: Samples) -> None:
    """Changes the `task` of those slices whose datasets have `prompts`."""
    with_prompts = [item for item in episode_slices if item.dataset.config.prompts]
    if not with_prompts:
        return
    keys = hash64(samples.keys(), text_key("prompts"))
    for episode_slice in with_prompts:
        prompts, tasks = episode_slice.dataset.config.prompts, episode_slice.ids["task"]
        drawn = tasks.copy()
        for task in prompts.keys() & set(tasks):
            has_task, choices = tasks == task, np.array(prompts[task], object)
            drawn[has_task] = choices[below(keys[episode_slice.block_rows[has_task]], len(choices))]
        episode_slice.ids["task"] = drawn
