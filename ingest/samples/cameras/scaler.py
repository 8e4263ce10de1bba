"""Tells whether frames have to be scaled, and which torch would do it, without importing torch."""

import functools
import importlib.util
import os
import platform
from contextlib import suppress
from pathlib import Path

from ingest.catalog import Catalog
from ingest.samples.cameras.fit import fitted_size

_VECTOR_FLAGS = "avx", "fma", "sve", "vsx", "vx"  # torch chooses its kernels by flags like these.


def scales_frames(catalog: Catalog) -> bool:
    """Returns whether any camera has to be scaled, going by the sizes that its dataset declares."""
    for dataset in catalog.datasets:
        for name, binding in dataset.bindings.items():
            config = catalog.streams[name].config
            if binding.feature.is_camera and config.size:
                stored = binding.shape[1:]
                if len(stored) != 2 or 0 in stored:
                    return True
                if fitted_size((stored[0], stored[1]), config.size, config.fit) != stored:
                    return True
    return False


@functools.cache
def scaler_identity() -> str:
    """Returns text that changes with torch's build, and with the kernels that it would choose."""
    spec, build = importlib.util.find_spec("torch"), None
    if spec and spec.origin:  # Unlike the package's metadata, this file names the commit.
        build = Path(spec.origin).with_name("version.py").read_text()
    return repr((build, platform.machine(), _vector_flags(), os.environ.get("ATEN_CPU_CAPABILITY")))


def _vector_flags() -> list[str]:
    """Returns the processor's vector instruction sets. Only Linux lists them."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.lower().startswith(("flags", "features")):
                return sorted(flag for flag in line.split() if flag.startswith(_VECTOR_FLAGS))
    return []
