"""Curves drawn in characters. Each curve has a mark of its own, so that they can be told apart without colour."""

import shutil
from collections.abc import Mapping
from itertools import cycle, pairwise

import click

from clearml_ops.domain.entities import Point
from mlkit_core.text import printable

HEIGHT = 14
AXIS_WIDTH = 10
_STYLES = (("•", "cyan"), ("x", "yellow"), ("o", "magenta"), ("+", "green"), ("#", "blue"), ("*", "red"))


def draw_chart(title: str, curves: Mapping[str, list[Point]]) -> str:
    finite = {label: [(p.step, p.value) for p in points if p.value is not None] for label, points in curves.items()}
    everything = [point for points in finite.values() for point in points]
    if not everything:
        return f"{printable(title)} has no finite value."
    (first, last), (low, high) = ((min(axis), max(axis)) for axis in zip(*everything, strict=True))
    width = max(20, min(shutil.get_terminal_size().columns, 120) - AXIS_WIDTH - 2)
    grid, legend = [[" "] * width for _ in range(HEIGHT)], []

    for (label, points), (character, colour) in zip(finite.items(), cycle(_STYLES), strict=False):
        mark = click.style(character, fg=colour)
        legend.append(f"{mark} {printable(label)}")
        places = [(_scale(x, first, last, width), _scale(y, low, high, HEIGHT)) for x, y in points]
        for (x0, y0), (x1, y1) in pairwise(places[:1] + places):
            length = max(abs(x1 - x0), abs(y1 - y0), 1)
            for along in range(length + 1):
                grid[y0 + round((y1 - y0) * along / length)][x0 + round((x1 - x0) * along / length)] = mark

    labels = {0: f"{low:.4g}", HEIGHT - 1: f"{high:.4g}"}
    rows = [f"{labels.get(y, ''):>{AXIS_WIDTH}}│{''.join(grid[y]).rstrip()}" for y in reversed(range(HEIGHT))]
    margin = " " * AXIS_WIDTH
    steps = f"{margin} {first:<{width // 2},}{f'step {last:,}':>{width - width // 2}}"
    return "\n".join([printable(title), *rows, f"{margin}└{'─' * width}", steps, f"{margin} {'   '.join(legend)}"])


def _scale(value: float, low: float, high: float, cells: int) -> int:
    return round((value / 2 - low / 2) / (high / 2 - low / 2) * (cells - 1)) if high / 2 > low / 2 else 0
