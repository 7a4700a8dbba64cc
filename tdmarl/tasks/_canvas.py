"""A board of square cells, on which a task draws itself."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

_WIDTH, _CAPTION = 480, 32
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


class Canvas:
    """Agents that share a cell stand side by side. A colour is any whole number."""

    def __init__(self, columns: int, rows: int) -> None:
        self._cell = cell = max(16, _WIDTH // columns // 2 * 2)
        self._image = Image.new("RGB", (columns * cell, rows * cell + _CAPTION), "white")
        self._pen = ImageDraw.Draw(self._image)
        self._agents: dict[tuple[int, int], list[tuple[int, Any]]] = defaultdict(list)
        self._rings: dict[tuple[int, int], int] = defaultdict(int)

    def _box(self, x: float, y: float, radius: float) -> list[float]:
        return [(c + 0.5 + side * radius) * self._cell for side in (-1, 1) for c in (x, y)]

    def _text(self, x: float, y: float, text: Any, size: float, colour: str) -> None:
        centre = (x + 0.5) * self._cell, (y + 0.5) * self._cell
        self._pen.text(centre, str(text), colour, anchor="mm", font_size=max(6, size * self._cell))

    def tile(self, x: int, y: int, label: str = "") -> None:
        self._pen.rectangle(self._box(x, y, 0.48), "#e8e8e8")
        self._text(x, y - 0.38, label, 0.13, "black")

    def ring(self, x: int, y: int, colour: int) -> None:
        radius = max(0.1, 0.44 - 0.06 * self._rings[x, y])
        self._rings[x, y] += 1
        outline = _COLOURS[colour % len(_COLOURS)]
        self._pen.ellipse(self._box(x, y, radius), outline=outline, width=self._cell // 24 + 1)

    def agent(self, x: int, y: int, colour: int, label: Any) -> None:
        self._agents[x, y].append((colour, label))

    def finish(self, caption: str) -> np.ndarray:
        for (x, y), agents in self._agents.items():
            away = 0.2 * (len(agents) > 1)
            for n, (colour, label) in enumerate(agents):
                angle, radius = 2 * math.pi * n / len(agents), 0.3 - 0.6 * away
                at = x + away * math.cos(angle), y + away * math.sin(angle)
                self._pen.ellipse(self._box(*at, radius), _COLOURS[colour % len(_COLOURS)])
                self._text(*at, label, 0.6 * radius, "white")
        self._pen.text((8, self._image.height - 24), caption, "black", font_size=16)
        return np.asarray(self._image)
