"""The report's figures, as images that a page can hold inline."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

MOST_POINTS = 2000
MOST_NAMED_CLASSES = 20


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


def curve(steps: Sequence[float], values: Sequence[float]) -> str:
    figure, axes = _axes(3.6, 2.2)
    stride = max(len(steps) // MOST_POINTS, 1)
    axes.plot(steps[::stride], values[::stride], marker="o" if len(steps) < 15 else None)
    axes.set_xlabel("step")
    return inline(figure)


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
        # Matplotlib starts a formula at $, and hides a name that begins with _.
        legend = " " + name.replace("$", r"\$")
        own = points[labels == label]
        axes.scatter(own[:, 0], own[:, 1], s=8, color=colour, label=legend)
    if 1 < len(classes) <= MOST_NAMED_CLASSES:
        figure.legend(loc="outside right center", frameon=False, markerscale=2)
    return inline(figure)
