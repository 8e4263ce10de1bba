"""Reads a stored dataset of any format, through one interface: `DatasetSource`.

In: a dataset's entry in the config. Out: its features and episodes, an episode's rows as arrays,
and a camera's pictures by frame, as packets, image files or arrays. Nothing here decodes a video.

    source.py          The interface, which a new format implements in a folder of its own.
    choose.py          Opens a config's dataset as the source that its format needs.
    discover.py        Finds the datasets below a folder.
    info.py, features.py, episodes.py, tasks.py
                       The metadata that every source provides.
    rows.py            Validates a source's rows, and converts them to arrays.
    pictures.py        The forms in which a source provides pictures.
    corrections.py     Each camera's channel order, rotation and flip.
    videos.py          The base of sources that keep cameras in video files.
    lerobot/           LeRobot's parquet and Lance storage. No other package knows those files.
    recordings/        The base of the raw formats: hdf5/, zarr/, rlds/ and mcap/.
    chunked/           The chunked arrays that HDF5 and Zarr share.
    episode_source.py  The simple base class for users' formats, which custom.py adapts.
    extras.py, inferred.py, tables/
                       Features beyond the declared ones, such as the columns of side tables.

The other modules are tools for sources: caching, naming and parsing files, and
checking timestamps.
"""
