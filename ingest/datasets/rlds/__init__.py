"""Reads RLDS datasets, such as Open X-Embodiment's and DROID, in place and without TensorFlow.

A shard is a TFRecord file. Each of its records is one `tf.train.Example` for a whole episode, with
a flat list for each feature. Nothing in it says where a step is, so each shard is scanned once.

    source.py    The `DatasetSource`.
    splits.py    dataset_info.json: the splits, and the shards that hold a choice of them.
    specs.py     features.json: each list's type, shape and encoding.
    records.py   Finds a shard's records, and the lists in a record.
    values.py    Decodes a list, or one step of it.
    tasks.py     Finds an episode's instructions.
    index.py     Scans a shard, and reads single lists and pictures by the result.
"""
