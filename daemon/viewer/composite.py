"""The whole view as one image, for a video."""

from typing import Any

import cv2
import numpy as np

from crossband.daemon.viewer.panels import MIN_SCORE, PANEL_BOX, SCORE_COLORS, TITLES, draw_panels
from crossband.daemon.viewer.status_fields import explain_missing_panels, format_status_fields
from crossband.frames import Pair
from crossband.geometry import Size
from crossband.images import DisplayImage, fit_size, resize_for_display
from crossband.wire import MatchMessage, StatusMessage

_BACKGROUND, _BORDER, _MUTED, _TEXT = (26, 20, 17), (62, 52, 46), (170, 158, 150), (240, 235, 232)
_OK, _WARNING, _ACCENT = (130, 205, 90), (70, 175, 245), (250, 180, 100)
_HEADER_HEIGHT, _TITLE_HEIGHT, _PLOT_HEIGHT, _MARGIN = 40, 28, 92, 10


class CompositeImage:
    """Its size is set by the first pair's frames, and is even, as video codecs require."""

    def __init__(self, visible_size: Size, thermal_size: Size) -> None:
        height = max(fit_size(size, PANEL_BOX)[1] for size in (visible_size, thermal_size))
        self._cell_size = PANEL_BOX[0], height + height % 2
        self.size = 2 * PANEL_BOX[0], self._get_cell_origin(len(TITLES))[1] + _PLOT_HEIGHT
        self._background = np.full((self.size[1], self.size[0], 3), _BACKGROUND, np.uint8)
        for index, title in enumerate(TITLES.values()):
            left, top = self._get_cell_origin(index)
            _draw_text(self._background, title, left + _MARGIN, top - 9, _MUTED)
        self._draw_legend()

    def draw_pair(
        self, message: MatchMessage, pair: Pair, status: StatusMessage, plots: list[dict[str, Any]]
    ) -> DisplayImage:
        image = self._background.copy()
        color = _OK if message.state == "ok" else _WARNING
        x = _draw_text(image, message.state.replace("_", " "), _MARGIN, 26, color)
        fields = {"Matches": str(len(message.score))} | format_status_fields(status)
        for label, value in fields.items():
            x = _draw_text(image, label, x + 28, 26, _MUTED)
            x = _draw_text(image, value, x + 8, 26, _TEXT)
        panels = draw_panels(message, pair.visible.image, pair.thermal.image)
        for index, name in enumerate(TITLES):
            left, top = self._get_cell_origin(index)
            if name in panels:
                self._draw_panel(image, panels[name], left, top)
            else:
                _draw_text(image, explain_missing_panels(message), left + _MARGIN, top + 30, _TEXT)
        for index, plot in enumerate(plots, len(TITLES)):
            self._draw_plot(image, plot, *self._get_cell_origin(index))
        return image

    def _get_cell_origin(self, index: int) -> tuple[int, int]:
        (row, column), (width, height) = divmod(index, 2), self._cell_size
        return column * width, _HEADER_HEIGHT + _TITLE_HEIGHT + row * (_TITLE_HEIGHT + height)

    def _draw_panel(self, image: DisplayImage, panel: DisplayImage, left: int, top: int) -> None:
        if len(panel) > self._cell_size[1]:
            size = fit_size((panel.shape[1], len(panel)), self._cell_size)
            panel = resize_for_display(panel, size)
        height, width = panel.shape[:2]
        left += (self._cell_size[0] - width) // 2
        image[top : top + height, left : left + width] = panel

    def _draw_legend(self) -> None:
        image, top = self._background, self._get_cell_origin(1)[1]
        x = _draw_text(image, f"Score {MIN_SCORE}", self.size[0] - 220, top - 9, _MUTED) + 8
        scale = SCORE_COLORS.repeat(6, axis=0)
        image[top - 19 : top - 9, x : x + len(scale)] = scale
        _draw_text(image, "1", x + len(scale) + 8, top - 9, _MUTED)

    def _draw_plot(self, image: DisplayImage, plot: dict[str, Any], left: int, top: int) -> None:
        left += _MARGIN
        width, height = self._cell_size[0] - 2 * _MARGIN, _PLOT_HEIGHT - _MARGIN
        x = _draw_text(image, plot["title"], left, top - 9, _MUTED)
        x = _draw_text(image, plot["value"], x + 8, top - 9, _TEXT)
        _draw_text(image, plot["range"], x + 28, top - 9, _MUTED)
        cv2.rectangle(image, (left, top), (left + width, top + height), _BORDER)
        points = np.reshape(plot["points"], (-1, 2)) * (width, -height) + (left, top + height)
        cv2.polylines(image, [np.rint(points).astype(np.int32)], False, _ACCENT, 1, cv2.LINE_AA)


def _draw_text(image: DisplayImage, text: str, x: int, y: int, color: tuple[int, ...]) -> int:
    """Draws on the baseline `y`, and returns the x at which the text ends."""
    font, scale = cv2.FONT_HERSHEY_SIMPLEX, 0.55
    cv2.putText(image, text, (x, y), font, scale, color, 1, cv2.LINE_AA)
    return x + cv2.getTextSize(text, font, scale, 1)[0][0]
