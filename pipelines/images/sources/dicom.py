"""DICOM files: each frame in the scanner's own units, such as Hounsfield's, with brighter meaning more."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..pixels import BadImage
from ..stored import Stored, Values
from .pieces import Container, Piece

if TYPE_CHECKING:  # pydicom is optional
    from pydicom import Dataset

NO_PIXELS = "DICOM files without pixels, such as reports"
NO_DECODER = "DICOM files in lossless JPEG or the like, which need `pip install python-gdcm`"
FUNCTIONAL_GROUPS = ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence")
HEADER_TAGS = ["Rows", "NumberOfFrames", "SOPClassUID"]


class Dicom(Container):
    sequential = False

    def _header(self) -> "Dataset":
        import pydicom

        try:
            return pydicom.dcmread(self._file, stop_before_pixels=True, specific_tags=HEADER_TAGS)
        except pydicom.errors.InvalidDicomError as error:
            raise BadImage("it does not start as a DICOM file does") from error

    def pieces(self) -> Iterator[Piece]:
        from pydicom.pixels import get_decoder

        header = self._header()
        if "Rows" not in header:
            kind = header.get("SOPClassUID")
            if kind is None or "Image" in kind.name:
                raise BadImage("it has no pixels, or is cut short")
            yield Piece(left_out=NO_PIXELS)
            return
        syntax = header.file_meta.TransferSyntaxUID
        if not get_decoder(syntax).is_available:
            yield Piece(left_out=NO_DECODER)
            return
        frames = int(header.get("NumberOfFrames") or 1)
        if frames > self._file.seek(0, os.SEEK_END) and not syntax.is_deflated:
            raise BadImage(f"it is too short for its {frames:,} frames")
        is_read_whole = frames <= 1 or syntax.is_deflated
        for frame in range(max(frames, 1)):
            yield Piece(f"#frame={frame}" if frames > 1 else "", (frame, is_read_whole))

    def read(self, piece: Piece) -> Stored:
        import pydicom
        from pydicom.pixels import apply_color_lut, pixel_array

        frame, is_read_whole = piece.place
        if is_read_whole:
            dataset: Dataset = pydicom.dcmread(self._file)
            values = pixel_array(dataset, index=frame)
        else:
            dataset = pydicom.Dataset()
            tags = [int(pydicom.tag.Tag(keyword)) for keyword in FUNCTIONAL_GROUPS]
            values = pixel_array(self._file, index=frame, ds_out=dataset, specific_tags=tags)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            return Stored(apply_color_lut(values, dataset)[..., :3])
        if values.ndim == 3:
            return Stored(values)
        padding = dataset.get("PixelPaddingValue")
        no_data = None
        if isinstance(padding, int):
            no_data = _measured(np.array([padding]).astype(values.dtype), dataset, frame).item()
        return Stored(_measured(values, dataset, frame)[..., None], no_data=no_data)


def _measured(values: Values, dataset: "Dataset", frame: int) -> Values:
    from pydicom.pixels import apply_modality_lut

    if dataset.PhotometricInterpretation == "MONOCHROME1":  # its lowest value is white
        is_unsigned = values.dtype.kind == "u"
        values = 2**dataset.BitsStored - 1 - values if is_unsigned else -1 - values
    if dataset.BitsAllocated == 1:
        return values * np.uint8(255)
    rescale = _rescale_of(dataset, frame)
    rescaled = apply_modality_lut(values, rescale)
    if rescaled.dtype != np.float64:
        return rescaled
    is_identity = rescale.get("RescaleSlope") == 1 and rescale.get("RescaleIntercept") == 0
    # The type follows from the header and not the values, so that all slices of a series have the same.
    return values if is_identity and values.itemsize <= 2 else rescaled.astype(np.float32)


def _rescale_of(dataset: "Dataset", frame: int) -> "Dataset":
    """Enhanced CT and MR files keep the rescale with each frame, or in a group that all frames share."""
    for keyword, item in zip(FUNCTIONAL_GROUPS, (frame, 0), strict=True):
        groups = dataset.get(keyword) or []
        if item < len(groups) and groups[item].get("PixelValueTransformationSequence"):
            return groups[item].PixelValueTransformationSequence[0]
    return dataset
