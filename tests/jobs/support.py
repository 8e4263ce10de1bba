"""Configs whose jobs run in the test's process. test_on_ray.py shows that Ray gives the same."""

from functools import partial

from tests import support

config_for = partial(support.config_for, decode_workers=0)
WITHOUT_RAY = "loader.decode_workers=0"
