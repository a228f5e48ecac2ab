"""Summaries and reductions of a series' points."""

from itertools import pairwise

from clearml_ops.domain.entities import Metric, Point


def summarise(metric: str, variant: str, points: list[Point]) -> Metric:
    """`points` are in step order, and there is at least one."""
    low, high = _extremes(points) or (None, None)
    return Metric(
        metric=metric,
        variant=variant,
        last_value=points[-1].value,
        last_step=points[-1].step,
        min_value=low.value if low else None,
        min_step=low.step if low else None,
        max_value=high.value if high else None,
        max_step=high.step if high else None,
        iterations=len(points),
    )


def downsample(points: list[Point], most: int) -> list[Point]:
    """The two ends, and the lowest and highest point of each stretch between: an average would hide a spike."""
    if len(points) <= most:
        return points
    inner, stretches = points[1:-1], (most - 2) // 2
    kept = {points[0], points[-1]}
    for start, stop in pairwise(len(inner) * index // stretches for index in range(stretches + 1)):
        kept.update(_extremes(inner[start:stop]) or inner[start : start + 1])
    return sorted(kept, key=lambda point: point.step)


def _extremes(points: list[Point]) -> tuple[Point, Point] | None:
    finite = [point for point in points if point.value is not None]
    if not finite:
        return None
    return min(finite, key=lambda point: point.value or 0.0), max(finite, key=lambda point: point.value or 0.0)
