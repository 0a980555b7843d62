"""A drawing as a picture file, through Matplotlib."""

from __future__ import annotations

import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from synth.arrays import Floats
from synth.errors import InputError
from synth.files import PathLike, check_writable, replacing
from synth.report.drawing.marks import COLOURS, PIXELS_PER_INCH, TEXT_SIZE, Drawing, Label, Mark, draw_limit
from synth.solvers.bounds import bound
from synth.topology.graph import Topology
from synth.topology.groups import physical
from synth.words import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = ".svg", ".png", ".pdf"
_STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
_PALETTE = {None: "none"} | {name: light for name, (light, _) in COLOURS.items()}
_MARGIN, _LINE, _LEAST_WIDTH, _LETTER = 23, 18, 644, 7  # pixels
_POINTS = 72 / PIXELS_PER_INCH  # in a pixel
_DOTS_PER_INCH, _MOST_DOTS = 110, 6000


def plot_topology(topology: Topology, path: PathLike) -> None:
    """Draw to an .svg, .png or .pdf file, with the links that limit an allreduce marked."""
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(
            f"{path}: cannot tell what kind of picture to write; end it in {', '.join(_FORMATS)}"
        )
    if find_spec("matplotlib") is None:
        raise InputError("drawing needs matplotlib; install it with `pip install 'collsynth[plot]'`")
    check_writable(path)
    import matplotlib

    with matplotlib.rc_context(_STYLE):
        job = physical(topology)
        title = f"{job.name}: {counted(job.ranks, 'GPU')}"
        figure = _figure(title, draw_limit(bound(topology, "allreduce")))
        resolution = min(_DOTS_PER_INCH, _MOST_DOTS / figure.get_size_inches().max())
        with replacing(path) as file:
            figure.savefig(file, format=suffix[1:], dpi=resolution)


def _figure(title: str, drawing: Drawing) -> Figure:
    """One set of axes in pixels, filled from the top down."""
    from matplotlib.figure import Figure

    width = max(_LEAST_WIDTH, *(panel.width for panel in drawing.panels))
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()

    def write(text: str, top: float, colour: str = "text", bold: bool = False) -> float:
        font: dict[str, Any] = {"size": 11, "weight": 700} if bold else {"size": 9.5}
        for line in textwrap.wrap(text, int(width / _LETTER * (0.8 if bold else 1))):
            axes.text(0, top, line, va="top", color=_PALETTE[colour], **font)
            top += _LINE * (1.3 if bold else 1)
        return top

    top = write(title, 0, bold=True)
    for sentence, colour in drawing.legend:
        top = write(sentence, top, colour)
    for panel in drawing.panels:
        top = write(panel.title, top + _LINE, bold=True)
        for mark in panel.marks:
            _put(axes, mark, np.array([(width - panel.width) / 2, top]))
        top += panel.height
    axes.set(xlim=(-_MARGIN, width + _MARGIN), ylim=(top + _MARGIN, -_MARGIN))
    figure.set_size_inches((width + 2 * _MARGIN) / PIXELS_PER_INCH, (top + 2 * _MARGIN) / PIXELS_PER_INCH)
    return figure


def _put(axes: Axes, mark: Mark, corner: Floats) -> None:
    from matplotlib import patches, path

    if isinstance(mark, Label):
        x, y = corner + np.array([mark.x, mark.y])
        axes.text(
            x, y, mark.text, size=TEXT_SIZE * _POINTS, color=_PALETTE[mark.colour], ha="center", zorder=1
        )
        return
    codes = {"M": [path.Path.MOVETO], "L": [path.Path.LINETO], "Q": [path.Path.CURVE3] * 2}
    outline = path.Path(corner + mark.points, [code for verb in mark.verbs for code in codes[verb]])
    fill, stroke = _PALETTE[mark.fill], _PALETTE[mark.stroke]
    axes.add_artist(patches.PathPatch(outline, fc=fill, ec=stroke, lw=mark.width * _POINTS, zorder=1))
