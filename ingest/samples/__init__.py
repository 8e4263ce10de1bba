"""Makes finished samples, with no knowledge of Ray.

In: a catalog, and the dataset, episode and frame of each sample, from the plan. Out: a block, which
is a dict of NumPy columns. `maker.py` runs these steps in order:

1. `read/` fetches rows and pictures, or takes the pictures from the frame cache.
2. `cameras/` decodes and resizes the pictures.
3. `numbers/` transforms, normalises and validates the numbers.
4. `columns.py` assembles the block and runs `sample.hook`.
5. `sample_transforms.py` runs `sample.transforms`.

`recycling.py` reuses the memory of blocks and batches. `trial.py` tries the user's code on one
sample before any worker starts, and `user_code.py` isolates it from the trainer.

`indexed.py` and `describe.py` are `ingest.dataset` and `ingest.describe`, with `ranges.py`.
`serving/` repeats the steps for a live robot, and inverts them for its actions.
"""
