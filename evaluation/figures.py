"""The report's figures, as images that a page can hold inline."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import uniform_filter1d

MOST_POINTS = 2000
MOST_MARKED = 20  # a curve of more points is smoothed
AVERAGES = 15  # a moving average spans one such part of its curve
MOST_NAMED_CLASSES = 20


class Series(NamedTuple):
    """A metric's readings. Those without an interval are their own bounds."""

    steps: NDArray[np.float64]
    values: NDArray[np.float64]
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]


def inline(picture: Figure | Image.Image) -> str:
    data = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(data, format="png", dpi=144)
    else:
        picture.save(data, "PNG")
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def _axes(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curve(lines: Mapping[str, Series | None]) -> str:
    """A line for each run. One that lacks this metric is None, so that each run keeps its colour."""
    figure, axes = _axes(3.6, 2.4)
    for number, (name, series) in enumerate(lines.items()):
        if series is not None:
            _draw(axes, series, f"C{number}", _plain(name))
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y", alpha=0.3)
    if len(lines) > 1:
        axes.legend(frameon=False, fontsize="small")
    return inline(figure)


def _draw(axes: Axes, series: Series, colour: str, label: str) -> None:
    steps, values, lows, highs = series
    if len(steps) <= MOST_MARKED:
        axes.plot(steps, values, color=colour, marker="o", markersize=4, label=label)
        axes.vlines(steps, lows, highs, color=colour, alpha=0.4)
        return
    stride = max(len(steps) // MOST_POINTS, 1)
    axes.plot(steps[::stride], values[::stride], color=colour, alpha=0.25, linewidth=1)
    averaged = uniform_filter1d(values, max(len(steps) // AVERAGES, 3))
    axes.plot(steps[::stride], averaged[::stride], color=colour, label=label)


def _plain(name: str) -> str:
    """Matplotlib starts a formula at $, hides a name that begins with _, and cannot draw bytes that are not UTF-8."""
    return " " + name.replace("$", r"\$").encode(errors="backslashreplace").decode()


def time_bars(seconds: Mapping[str, float]) -> str:
    figure, axes = _axes(6, 2.2)
    stages = sorted(seconds, key=lambda stage: seconds[stage])
    axes.bar_label(axes.barh(stages, [seconds[stage] for stage in stages]), fmt="%.1f s", padding=3)
    axes.margins(x=0.15)
    return inline(figure)


def feature_map(features: NDArray[np.float32], labels: NDArray[np.int32], classes: Sequence[str]) -> str:
    """t-SNE of the cosine distances."""
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(features) - 1) / 3)
    tsne = TSNE(metric="cosine", perplexity=perplexity, init="random", max_iter=500, random_state=0)
    points = tsne.fit_transform(features)
    figure, axes = _axes(7, 5)
    axes.set_axis_off()
    colours = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    for label in np.unique(labels):
        name = classes[label] if label >= 0 else "unlabelled"
        colour = colours(label % colours.N) if label >= 0 else "grey"
        own = points[labels == label]
        axes.scatter(own[:, 0], own[:, 1], s=8, color=colour, label=_plain(name))
    if 1 < len(classes) <= MOST_NAMED_CLASSES:
        figure.legend(loc="outside right center", frameon=False, markerscale=2)
    return inline(figure)
