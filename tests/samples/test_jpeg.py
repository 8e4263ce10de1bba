"""JPEG files give Pillow's pixels, whichever decoder reads them, and damage is refused."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from ingest.datasets.features import parse_feature
from ingest.errors import DataError
from ingest.samples.cameras.pixels import rgb_image

CAMERA = parse_feature("top", {"dtype": "image", "shape": [37, 51, 3]})
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 51, 3), np.uint8))


def jpeg(mode="RGB", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    NOISE.convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


FILES = {
    **{f"subsampling {n}": jpeg(subsampling=n) for n in range(3)},
    "progressive": jpeg(progressive=True),
    "grey": jpeg("L"),
    "cmyk": jpeg("CMYK"),
    "upright": jpeg(orientation=1),
    "turned": jpeg(orientation=6),
    "padded": jpeg() + bytes(100),
    "extraneous bytes": jpeg()[:-2] + bytes(50) + b"\xff\xd9",
}


@pytest.mark.parametrize("name", FILES)
def test_a_jpeg_has_pillows_pixels(name):
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[name]))).convert("RGB")
    np.testing.assert_array_equal(rgb_image(FILES[name], CAMERA, "").transpose(1, 2, 0), expected)


@pytest.mark.parametrize("end", [b"", b"\xff\xd9"])
def test_a_jpeg_that_lacks_data_is_refused(end):
    with pytest.raises(DataError, match="an image does not decode"):
        rgb_image(jpeg()[:-400] + end, CAMERA, "an image")
