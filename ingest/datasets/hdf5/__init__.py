"""HDF5 recordings: ALOHA's, with a file for each episode, and robomimic's, with a group for each.

file.py      Opens a file with h5py, and finds its members without leaving it.
arrays.py    Asks h5py where an array's bytes lie, so that rows are read without it.
episodes.py  Finds a file's episodes, and what it says about them.
survey.py    Declares the features, from a few episodes.
source.py    `Hdf5Source`.
"""
