"""Reads the manual's code, and runs it without decode workers."""

import functools
import re

import ingest


def blocks(page, language):
    """Returns the text of the page's code blocks in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def needs_ray(code):
    """Returns whether `code` calls something that starts Ray even without decode workers."""
    return bool(re.search(r"ingest\.(stream|connect)\(|\bimport ray\b", code))


def default_to_no_workers(setattr=setattr):
    """Makes `parse_config` and `load_config` set `loader.decode_workers: 0` where it is unset."""

    def wrap(function, parse_config=ingest.parse_config):
        @functools.wraps(function)
        def wrapper(*arguments, **options):
            config = function(*arguments, **options)
            is_set = config.loader.decode_workers is not None
            return config if is_set else parse_config(config, ["loader.decode_workers=0"])

        return wrapper

    for name in ("parse_config", "load_config"):
        setattr(ingest, name, wrap(getattr(ingest, name)))
