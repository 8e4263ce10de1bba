import numpy as np

from ingest.catalog import open_catalog
from ingest.samples.report import Report
from tests.formats import mcap
from tests.support import config_for, in_order, marked_frames

STATE = {"state": {"source": mcap.STATE}}
TOP = {"top": {"source": mcap.CAMERA}}
SKIP = "mixture.on_error=skip"


def config_of(path, streams=mcap.STREAMS, *overrides, **settings):
    entry = {"path": path, "fps": 30} | settings
    return config_for(entry, streams, *overrides, decode_workers=0)


def read(path, streams=mcap.STREAMS, *overrides, **settings):
    return in_order(config_of(path, streams, *overrides, **settings), report=Report())


def opened(path, streams=mcap.STREAMS, *overrides, **settings):
    return open_catalog(config_of(path, streams, *overrides, **settings)).datasets[0]


def counting_joints(stamps, topic="/joint_states", names=mcap.JOINTS):
    """Returns messages in which each joint holds the message's number."""
    return mcap.joints(topic, np.arange(len(stamps))[:, None].repeat(len(names), 1), stamps, names)


def counting_camera(stamps, form="jpeg", **options):
    """Returns messages whose pictures are marked with the message's number."""
    return mcap.camera(mcap.CAMERA, marked_frames(0, len(stamps)), stamps, form, **options)
