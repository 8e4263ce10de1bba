"""The steps on a sample's numbers: transform, `rescale`, deltas, poses, normalising and padding.

In: stored values of one dataset, gathered into windows. Out: the values that the policy sees, or a
`DataError` that names the row. Training, `stats` and serving all run `transforms.py`.
"""
