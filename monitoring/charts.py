"""Line charts as coordinates for SVG. However long a run, a line has a bounded number of points."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 360, 170
LEFT, RIGHT, TOP, BOTTOM = 46, 346, 8, 148
MOST_POINTS = 300
MOST_LINES = 6

Series = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    name: str
    points: list[tuple[float, float]]
    last: str


@dataclass(frozen=True)
class Chart:
    title: str
    advice: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, advice: str, series: Mapping[str, Series], unit: str = "") -> Chart | None:
    """None if there is nothing to draw. A `unit` of % shows shares as percentages."""
    arrays = {name: array for name, values in series.items() if len(array := _finite(values))}
    thinned = {name: _thin(array) for name, array in list(arrays.items())[:MOST_LINES]}
    if not thinned:
        return None
    everything = np.concatenate(list(thinned.values()))
    xs, ys = _ticks(0, max(4, everything[:, 0].max())), _ticks(min(0, everything[:, 1].min()), everything[:, 1].max())
    x_end = max(4, everything[:, 0].max())

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = x / x_end, (y - ys[0]) / (ys[-1] - ys[0])
        return round(float(LEFT + across * (RIGHT - LEFT)), 1), round(float(BOTTOM - up * (BOTTOM - TOP)), 1)

    lines = [
        Line(name, [place(x, y) for x, y in array], label(arrays[name][-1, 1], unit)) for name, array in thinned.items()
    ]
    x_ticks = [(place(x, ys[0])[0], label(x)) for x in xs if x <= x_end]
    return Chart(title, advice, lines, x_ticks, [(place(0, y)[1], label(y, unit)) for y in ys])


def label(value: float, unit: str = "") -> str:
    if unit == "%":
        return f"{value:.0%}"
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g}{suffix}{unit}"
    return f"{value:.3g}{unit}"


def _finite(values: Series) -> np.ndarray:
    array = np.array(values, np.float64).reshape(-1, 2)
    kept: np.ndarray = array[np.isfinite(array).all(axis=1)]
    return kept


def _thin(array: np.ndarray) -> np.ndarray:
    """The means of equal stretches."""
    if len(array) <= MOST_POINTS:
        return array
    return np.array([stretch.mean(axis=0) for stretch in np.array_split(array, MOST_POINTS)])


def _ticks(low: float, high: float) -> list[float]:
    """Round values that span the range in about four intervals."""
    high = high if high - low > 1e-12 else low + 1
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    size = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [size * index for index in range(math.floor(low / size), math.ceil(high / size - 1e-9) + 1)]
