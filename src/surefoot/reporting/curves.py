"""A run's curves, thinned as they grow, so that neither their size nor the cost of a new step depends on its length."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

BINS = 400

Point = tuple[int, float]


@dataclass
class Curve:
    """Keeps a metric's ends, and the lowest and highest point of each bin, so that no spike is lost."""

    first: Point
    last: Point = (0, 0.0)
    bins: list[tuple[Point, Point]] = field(default_factory=list)
    bin_size: int = 1
    count: int = 0
    total: float = 0.0

    def add(self, point: Point) -> None:
        if self.count == BINS * self.bin_size:
            self.bins = [_extremes(*left, *right) for left, right in zip(self.bins[::2], self.bins[1::2], strict=True)]
            self.bin_size *= 2
        if self.count % self.bin_size:
            self.bins[-1] = _extremes(*self.bins[-1], point)
        else:
            self.bins.append((point, point))
        self.last = point
        self.count += 1
        self.total += point[1]

    def columns(self) -> list[tuple[float, ...]]:
        """Returns the kept points as [steps, values]."""
        points = {self.first, self.last, *(point for pair in self.bins for point in pair)}
        return list(zip(*sorted(points), strict=True))


def _extremes(*points: Point) -> tuple[Point, Point]:
    return min(points, key=lambda point: point[1]), max(points, key=lambda point: point[1])


def extend_curves(curves: dict[str, Curve], line: Mapping[str, Any]) -> None:
    """Adds each number in a line of metrics to its curve."""
    for name, value in line.items():
        if name != "step" and isinstance(value, int | float):
            point = (line["step"], value)
            if name not in curves:
                curves[name] = Curve(point)
            curves[name].add(point)
