"""What a backbone expects of an image. It travels with the weights."""

import math
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from ...common.errors import UserError
from ...common.progress import say
from .boxes import centre_rule, whole_rule
from .pixels import PixelFormat, describe_pixels
from .sources import Source
from .survey import Statistics, survey
from .value_range import GivenRange, ValueRange
from .views import LARGEST_VIEW, Shape

_say_once = cache(say)  # a run evaluates the same sets many times


@dataclass(frozen=True)
class Preprocessing:
    format: PixelFormat
    statistics: Statistics
    size: int  # the shorter side of the view used for evaluation
    centre_share: float  # of the shorter side, in the view used for evaluation
    # False for weights from before sets had value ranges. They read files as they did, so that their features stay.
    measures_range: bool = True
    # Whether the centre crop is torchvision's and timm's. False for earlier weights, which crop whole source pixels.
    resizes_first: bool = True
    given: GivenRange = field(default_factory=GivenRange)  # for one command; `for_data` puts it into the format
    aspect: float = 1.0  # the evaluation view's width over its height
    whole_picture: bool = False  # whether that view is all of the picture, stretched to fit, and not its centre

    @property
    def shape(self) -> Shape:
        """The evaluation view's height and width."""
        return round(self.size / min(self.aspect, 1)), round(self.size * max(self.aspect, 1))

    def crop_rule(self, shape: Shape | None = None) -> NDArray[np.float32]:
        """How the evaluation view is cut. Training's unaugmented views have their own `shape`, cut at whole pixels."""
        if self.whole_picture:
            return whole_rule()
        return centre_rule(self.centre_share, shape or self.shape, self.resizes_first and shape is None)

    def description(self) -> dict[str, Any]:
        """JSON, as a weights file holds it."""
        description = asdict(self)
        del description["given"]
        return description

    @classmethod
    def from_description(cls, stored: dict[str, Any]) -> "Preprocessing":
        """Raises ValueError if it is damaged."""
        found = TypeAdapter(cls).validate_python({"measures_range": False, "resizes_first": False, **stored})
        mean = np.array(found.statistics.mean)
        std = np.array(found.statistics.std)
        if found.format.channels < 1 or found.format.bits not in (8, 16):
            raise ValueError("its pixel format is not one of viewmill's")
        if not len(mean) == len(std) == found.format.channels or not (np.isfinite([mean, std]).all() and std.min() > 0):
            raise ValueError("it lacks a mean and a positive deviation for each channel")
        has_shape = 1 / LARGEST_VIEW <= found.aspect <= LARGEST_VIEW and 0 < found.size <= LARGEST_VIEW
        if not (has_shape and max(found.shape) <= LARGEST_VIEW and 0 < found.centre_share <= 1):
            raise ValueError("its view's size or crop is out of bounds")
        return found

    def with_given(self, given: GivenRange) -> "Preprocessing":
        return replace(self, given=given)

    def for_data(self, source: Source) -> "Preprocessing":
        """For embedding or scoring a set. The weights' own range stays, unless it is not one for such files.

        The result keeps its range for any further set, so a validation set shares that of its training set.
        """
        found = survey(source)
        own = self.format.range
        bounds = self.given.value_range
        no_data = self.given.no_data
        is_given = self.given != GivenRange()
        if not found.files or not (is_given or self.measures_range):
            return self
        pixel_format = replace(self.format, drops_alpha=found.has_mistagged_band and self.measures_range)
        is_settled = own is not None and own.fixed and own.dtype != "uint8"
        if not is_given and (is_settled or not found.deep_samples):
            return replace(self, format=pixel_format)

        if no_data is None and own is not None:
            no_data = own.no_data
        measured = found.choose_format(self.format.channels, self.format.bits, bounds, no_data)
        assert measured.range is not None
        chosen = measured.range
        if bounds is None and own is not None and self._range_suits(measured.range):
            chosen = replace(own, no_data=no_data)
            if own.clips(measured.range):
                _say_once(
                    f"{source.path} has values from {measured.range}, which the weights' range, {own}, largely cuts "
                    "off. If its units differ from those of the training set, give --value-range."
                )
        elif bounds is None:
            kind = describe_pixels(np.dtype(chosen.dtype), found.format.channels)
            _say_once(
                f"{source.path} holds {kind} images, for which "
                f"the weights have no value range. Its own is used: {chosen}. "
                "To read several sets alike, give each the same --value-range."
            )
        pixel_format = replace(pixel_format, bits=measured.bits, range=replace(chosen, fixed=True))
        return replace(self, format=pixel_format, statistics=self._statistics_in(chosen), given=GivenRange())

    def _range_suits(self, measured: ValueRange) -> bool:
        """Files of the type that a deep model trained on are taken to be in the same units, however dark."""
        own = self.format.range
        if own is None or not own.applies_to(np.dtype(measured.dtype)):
            return False
        same_units = self.format.bits > 8 and own.dtype == measured.dtype
        return own.fixed or same_units or own.resembles(measured)

    def _statistics_in(self, new: ValueRange) -> Statistics:
        """Deep weights without a range scaled by that of the type. These statistics give them the same input."""
        dtype = np.dtype(new.dtype)
        if self.measures_range or self.format.range or self.format.bits == 8 or dtype not in (np.uint16, np.int16):
            return self.statistics
        mean = np.array(self.statistics.mean) * self.format.white + np.iinfo(dtype).min
        std = np.array(self.statistics.std) * self.format.white
        return Statistics(tuple(((mean - new.black) / new.span).tolist()), tuple((std / new.span).tolist()))

    def continued_on(self, wanted: "Preprocessing", origin: object) -> "Preprocessing":
        """For a run that starts from these weights: its own view size, and their normalisation and crop."""
        channels = self.format.channels
        grey_as_rgb = channels == 3 and wanted.format.channels == 1
        if channels != wanted.format.channels and not grey_as_rgb:
            raise UserError(f"{origin} takes {self.format} images, but the data is {wanted.format}.")
        wanted = replace(wanted, centre_share=min(self.centre_share, 1), whole_picture=self.whole_picture)
        if self.format.bits > wanted.format.bits and not grey_as_rgb:
            return wanted  # statistics of measurements say nothing of photos
        value_range = wanted.format.range
        statistics = self.statistics
        if value_range is not None:
            value_range = self._continued_range(value_range)
            statistics = self._statistics_in(value_range)
        pixel_format = replace(wanted.format, channels=channels, range=value_range)
        return replace(wanted, format=pixel_format, statistics=statistics)

    def _continued_range(self, measured: ValueRange) -> ValueRange:
        own = self.format.range
        if own is not None and not measured.fixed and self._range_suits(measured):
            no_data = own.no_data if measured.no_data is None else measured.no_data
            return replace(own, dtype=measured.dtype, no_data=no_data)
        return measured.rounded() if self.format.bits == 8 else measured

    def card(self) -> dict[str, Any]:
        """How to prepare an image without viewmill."""
        resized = [math.floor(side / self.centre_share) for side in self.shape]
        card = {
            "input": "(pixels / white - mean) / std, as (images, channels, height, width)",
            "channels": self.format.channels,
            "channel_order": {1: "grey", 3: "RGB"}.get(self.format.channels, "as in the files"),
            **self.statistics.for_files(self.format),
            "size": self.size,
            "resize": min(resized),  # the shorter side, before the centre is cropped
            "crop_share": self.centre_share,
            "interpolation": "bilinear, antialiased",
        }
        if self.aspect != 1:
            card["size"] = list(self.shape)
            card["resize"] = resized
            card["crop"] = "resize in proportion until the picture covers `resize`, then crop the centre to `size`"
        if self.whole_picture:
            card["resize"] = list(self.shape)
            card["crop_share"] = 1.0
            card["crop"] = "none: resize the whole picture to the height and width in `resize`"
        if self.format.main_range is not None:
            card["pixel_type"] = self.format.main_range.dtype
            card["no_data"] = self.format.main_range.no_data
            card["first"] = "set NaN, infinities and no-data values to value_range[0], and clip pixels to value_range"
        return card
