"""Microseconds for which decoding one JPEG holds the GIL. A process decodes no more than one image in that time.

The pictures are 16 pixels wide, so the part that runs without the GIL is next to nothing. All of the CPU time is
counted, which makes each figure an upper bound.
"""

import io
import time
from collections.abc import Callable
from functools import partial

from PIL import ExifTags, Image, ImageCms
from PIL.TiffImagePlugin import IFDRational

import harness
from viewmill.pipelines.images.decode import open_picture
from viewmill.pipelines.images.pixels import RGB

CALLS = 500
Tag = ExifTags.Base


def camera_exif(orientation: int) -> Image.Exif:
    """The tags that a phone writes, with a maker's note of the usual length."""
    exif = Image.Exif()
    exif.update(
        {
            Tag.ImageWidth: 4032,
            Tag.ImageLength: 3024,
            Tag.ImageDescription: "A photograph",
            Tag.Make: "Maker",
            Tag.Model: "Phone 12 Pro",
            Tag.Orientation: orientation,
            Tag.XResolution: IFDRational(72),
            Tag.YResolution: IFDRational(72),
            Tag.ResolutionUnit: 2,
            Tag.Software: "Camera 17.1",
            Tag.DateTime: "2024:05:01 12:00:00",
            Tag.YCbCrPositioning: 1,
        }
    )
    exif[ExifTags.IFD.Exif] = {
        Tag.ExposureTime: IFDRational(1, 120),
        Tag.FNumber: IFDRational(16, 10),
        Tag.ISOSpeedRatings: 50,
        Tag.DateTimeOriginal: "2024:05:01 12:00:00",
        Tag.FocalLength: IFDRational(42, 10),
        Tag.MakerNote: bytes(20_000),
        Tag.LensModel: "back camera 4.2mm f/1.6",
    }
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSLatitude: (51.0, 30.0, 26.0)}
    return exif


def jpeg(orientation: int | None) -> bytes:
    file = io.BytesIO()
    picture = Image.linear_gradient("L").resize((16, 16)).convert("RGB")
    if orientation is None:
        picture.save(file, "JPEG")
    else:
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        picture.save(file, "JPEG", exif=camera_exif(orientation), icc_profile=profile)
    return file.getvalue()


def microseconds(call: Callable[[], object], rounds: int) -> float:
    """In the quickest round."""
    times = []
    for _ in range(rounds):
        started = time.process_time()
        for _ in range(CALLS):
            call()
        times.append(time.process_time() - started)
    return 1e6 * min(times) / CALLS


def decode(data: bytes) -> object:
    return open_picture(data).decode(RGB)


def parse_with_pillow(data: bytes) -> object:
    return Image.open(io.BytesIO(data)).getexif()[Tag.Orientation]


CASES = {
    "no EXIF": partial(decode, jpeg(None)),
    "camera EXIF": partial(decode, jpeg(1)),
    "camera EXIF, turned": partial(decode, jpeg(6)),
    "Pillow reading that orientation, without decoding": partial(parse_with_pillow, jpeg(1)),
}


def main() -> None:
    options = harness.parser(__doc__, CASES).parse_args()
    rounds = 3 if options.quick else 15
    results = {name: {"microseconds": microseconds(CASES[name], rounds)} for name in options.cases or CASES}
    harness.report_scores(results, options.json)


if __name__ == "__main__":
    main()
