"""Curves drawn by matplotlib: one as SVG for the page, or all as a PNG."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from coati.tools.report.curves import REWARD_AGAINST_KL, curve, title_of
from coati.tools.report.groups import RunGroup, StageRuns

WIDTH, HEIGHT = 4.0, 2.6  # of a chart, in inches
COLUMNS = 3
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # for colour-blind eyes too
_DASHES = ("solid", "dashed", "dotted")
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "coati",
    "text.parse_math": False,  # a $ in a run's name stays a $
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}


def pen(index: int) -> tuple[str, Any]:
    """The colour and the dashes of a stage's group."""
    turn, colour = divmod(index, len(_COLOURS))
    return _COLOURS[colour], _DASHES[turn % len(_DASHES)]


def svg(groups: Sequence[RunGroup], key: str) -> str:
    with matplotlib.rc_context(_STYLE):
        figure, text = Figure((WIDTH, HEIGHT)), io.StringIO()
        _draw(figure.add_axes((0.17, 0.17, 0.79, 0.71)), groups, key)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Inside HTML an SVG needs no preamble or namespace, and matplotlib's names for parts would repeat.
    element = "<svg" + text.getvalue().partition("<svg")[2]
    return re.sub(r' xmlns(:xlink)?="[^"]*"|(?<=<g) id="[^"]*"', "", element)


def png(stages: Sequence[StageRuns]) -> bytes:
    columns = min(COLUMNS, max(len(stage.keys) for stage in stages))
    rows = [math.ceil(len(stage.keys) / columns) for stage in stages]
    heights = [HEIGHT * n + 0.2 * (2 + len(stage.groups) // columns) for n, stage in zip(rows, stages, strict=True)]
    with matplotlib.rc_context(_STYLE):
        figure, image = Figure((WIDTH * columns, sum(heights)), layout="constrained"), io.BytesIO()
        panels = figure.subfigures(len(stages), squeeze=False, height_ratios=heights)[:, 0]
        for panel, count, (title, groups, keys) in zip(panels, rows, stages, strict=True):
            for place, key in enumerate(keys, 1):
                _draw(panel.add_subplot(count, columns, place), groups, key)
            lines = [Line2D([], [], color=colour, linestyle=dashes) for colour, dashes in map(pen, range(len(groups)))]
            labels = [group.label + f" ({len(group.runs)} seeds)" * (len(group.runs) > 1) for group in groups]
            panel.legend(lines, labels, title=title, loc="outside upper center", ncols=columns, frameon=False)
        figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def _draw(axes: Axes, groups: Sequence[RunGroup], key: str) -> None:
    curves = [curve(group, key) for group in groups]
    for index, (x, mean, low, high) in enumerate(curves):
        colour, dashes = pen(index)
        if key == REWARD_AGAINST_KL:  # KL goes back and forth, so a line or a band would tangle
            axes.vlines(x, low, high, color=colour, alpha=0.2)
            axes.plot(x, mean, ".", color=colour, markersize=4)
        else:
            axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
            axes.plot(x, mean, color=colour, linestyle=dashes, linewidth=1.4, marker="." if len(x) < 10 else "")
    held_out = [curve(group, f"eval/{key}") for group in groups]
    for index, (x, mean, low, high) in enumerate(held_out):
        colour, _ = pen(index)
        axes.vlines(x, low, high, color=colour, linewidth=1)
        axes.plot(x, mean, "o", color=colour, markerfacecolor="white", markersize=5, markeredgewidth=1.4, zorder=3)
    if any(line.x for line in held_out):
        axes.set_title("○ held out", loc="right", fontsize=8, color="#666666")
    values = [value for line in curves + held_out for value in (*line.low, *line.high)]
    if key.endswith(("loss", "norm")) and values and 0 < 1000 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    axes.set(title=title_of(key), xlabel="KL" if key == REWARD_AGAINST_KL else "step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=key != REWARD_AGAINST_KL, steps=[1, 2, 5, 10], min_n_ticks=1))
