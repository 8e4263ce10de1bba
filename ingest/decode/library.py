"""Imports torchcodec, or says what to install."""

import functools
from types import ModuleType

from ingest.errors import SetupError

INSTALL_FFMPEG = (
    "Install FFmpeg with its shared libraries on every node: `apt-get install ffmpeg`, "
    "`brew install ffmpeg`, or `conda install -c conda-forge ffmpeg`."
)


@functools.cache
def decoders() -> ModuleType:
    """`torchcodec.decoders`."""
    try:
        import torchcodec
        import torchcodec.decoders
    except (ImportError, OSError, RuntimeError) as error:
        raise SetupError(
            f"Cannot load torchcodec ({str(error).strip().splitlines()[0]}). "
            f"Install torchcodec>=1.0 beside the regular torch wheel. {INSTALL_FFMPEG}"
        ) from None
    if not hasattr(torchcodec.decoders, "VideoCodecParameters"):
        raise SetupError(
            f"Decoding needs torchcodec>=1.0, and this environment has {torchcodec.__version__}. "
            "Upgrade it, or give the workers an environment of their own in loader.runtime_env."
        )
    return torchcodec.decoders
