"""HEIC pictures, as phones write them."""

import io

from PIL import Image

from ...common.errors import import_extra

HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
BRANDS_END = 40


def is_heif(data: bytes) -> bool:
    """AVIF shares the general brands, and Pillow reads that itself."""
    return data[4:8] == b"ftyp" and data[8:12] in HEIF_BRANDS and b"avif" not in data[12:BRANDS_END]


def open_heif(data: bytes) -> Image.Image:
    """The primary picture, upright and in 8 bits. The plugin is not registered, so the user's Pillow stays as it is."""
    return import_extra("pi_heif", "pip install pi-heif").HeifImageFile(io.BytesIO(data))
