"""Builds each trainer's environment, and installs ingest into it as a user would.

openpi and GR00T are not on PyPI, so their environments have only versions that their locks pin.
"""

import json
import subprocess
import sys
from pathlib import Path

from tests.trainers import FOLDER, ROOT

OPENPI_PINS = """
    aiohttp==3.12.4 av==17.0.0 cachetools==5.5.2 click==8.2.1 filelock==3.18.0 fsspec==2025.3.0
    grpcio==1.73.0 huggingface-hub==0.32.3 jax==0.5.3 jinja2==3.1.6 matplotlib==3.10.3
    msgpack==1.1.0 numpy==1.26.4 omegaconf==2.3.0 packaging==25.0 pandas==2.2.3 pillow==11.2.1
    protobuf==4.25.8 psutil==7.0.0 pyarrow==20.0.0 pydantic==2.11.5 requests==2.32.3 rich==14.0.0
    torch==2.7.1 torchcodec==0.4.0 tqdm==4.67.1 typing-extensions==4.13.2 virtualenv==20.31.2
"""
GROOT_PINS = """
    accelerate==1.13.0 aiohttp==3.14.0 click==8.1.8 datasets==3.6.0 filelock==3.25.2
    fsspec==2025.3.0 huggingface-hub==0.36.2 jinja2==3.1.6 lazy-loader==0.5 matplotlib==3.10.1
    msgpack==1.1.0 numpy==1.26.4 omegaconf==2.3.0 opencv-python-headless==4.11.0.86 packaging==26.0
    pandas==2.2.3 pillow==12.2.0 platformdirs==4.9.4 protobuf==6.33.5 psutil==7.2.2 pyarrow==23.0.1
    pydantic==2.12.5 requests==2.34.2 rich==14.3.3 scipy==1.15.3 torch==2.9.0 torchcodec==0.8.0
    torchvision==0.24.0 tqdm==4.67.3 transformers==4.57.3 typing-extensions==4.15.0 xxhash==3.6.0
"""
ENVIRONMENTS = {
    "lerobot": ("3.12", ["lerobot[training,diffusion,transformers-dep]==0.7.1", "torch==2.14.1"]),
    "lerobot-oldest": ("3.10", ["lerobot==0.4.4", "torch==2.10.0"]),
    "opentau": ("3.10", ["opentau==0.14.0", "torch==2.10.0"]),
    "openpi": ("3.11", OPENPI_PINS.split()),
    "groot": ("3.12", GROOT_PINS.split()),
}


def uv(*arguments):
    line = [sys.executable, "-m", "uv", "--system-certs", "--quiet", *map(str, arguments)]
    subprocess.run(line, check=True)


def versions(folder):
    names = (path.stem.rpartition("-") for path in folder.glob("lib/*/site-packages/*.dist-info"))
    return {name: version for name, _, version in names}


def interpreter(version):
    """One of pyenv's, which uv cannot see behind its shims, or else whichever uv finds."""
    return next(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"), version)


def create(name):
    folder, (version, packages) = FOLDER / name, ENVIRONMENTS[name]
    uv("venv", "--clear", "--python", interpreter(version), folder)
    uv("pip", "install", "--python", folder, "pip", *packages)
    (folder / "before.json").write_text(json.dumps(versions(folder)))


def add_ingest(name):
    """With pip, which is readier than uv to upgrade what is there."""
    ingest = f"{ROOT}[{name}]" if name in ("openpi", "groot") else ROOT
    pip = [FOLDER / name / "bin/python", "-m", "pip"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", "-e", ingest], check=True)


if __name__ == "__main__":
    step = {"create": create, "add-ingest": add_ingest}[sys.argv[1]]
    for name in ENVIRONMENTS:
        step(name)
