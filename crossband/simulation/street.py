"""The simulated street, rendered from two horizontally offset viewpoints.

Each viewpoint has a canvas. Depth displaces an object along x in the thermal canvas by an integer
disparity, so the ground truth is exact.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from crossband.geometry import Points
from crossband.simulation import sprites
from crossband.simulation.sprites import Sprite

WIDTH, HEIGHT = 1500, 1000
_HORIZON_ROW, _HOUSE_ROW = 480, 600  # the houses have zero disparity
_DISPARITY_PER_ROW = 0.045
_WRAP_MARGIN = 300  # pixels beyond the canvas at which a moving object wraps around


@dataclass(frozen=True)
class _SceneObject:
    sprite: Sprite
    left: float
    base_row: int  # its ground contact, which sets its depth: a larger row is nearer
    speed: float = 0.0  # canvas pixels a second
    elevation: int = 0

    def get_position(self, seconds: float) -> tuple[int, int]:
        left = (self.left + self.speed * seconds + _WRAP_MARGIN) % (
            WIDTH + 2 * _WRAP_MARGIN
        ) - _WRAP_MARGIN
        return round(left), self.base_row - self.elevation - len(self.sprite.mask)


class Street:
    def __init__(self, seed: int, parallax: float) -> None:
        rng = np.random.default_rng(seed)
        self._visible, self._thermal = _Canvas(0, "color"), _Canvas(parallax, "temperature")
        background = sprites.make_background(rng, WIDTH, HEIGHT, skyline=0.57)
        static_objects, moving_objects = _make_static_objects(rng), _make_moving_objects(rng)
        for view in (self._visible, self._thermal):
            view.draw_static_objects(background, static_objects, moving_objects)

    def render_color(self, seconds: float) -> NDArray[np.uint8]:
        return self._visible.render_image(seconds)

    def render_temperature(self, seconds: float) -> NDArray[np.float32]:
        return self._thermal.render_image(seconds)

    def map_to_thermal(self, xy: Points, visible_seconds: float, thermal_seconds: float) -> Points:
        """Maps points from the visible canvas to the thermal one; NaN where occluded."""
        base_row, left = self._visible.find_surface(xy, visible_seconds, thermal_seconds)
        moved = xy + np.outer(left + self._thermal.get_disparity(base_row), (1, 0))
        is_occluded = (
            self._thermal.find_surface(moved, thermal_seconds, thermal_seconds)[0] != base_row
        )
        return np.where(is_occluded[:, None], np.nan, moved)

    def get_traffic_boxes(
        self, visible_seconds: float, thermal_seconds: float
    ) -> tuple[Points, Points]:
        """Returns the boxes, in each canvas, of cars and people whose center both cameras see."""
        visible = self._visible.get_traffic_boxes(visible_seconds)
        thermal = self._thermal.get_traffic_boxes(thermal_seconds)
        mapped = self.map_to_thermal(visible.mean(axis=1), visible_seconds, thermal_seconds)
        is_unoccluded = np.isclose(mapped, thermal.mean(axis=1)).all(axis=1)
        return visible[is_unoccluded], thermal[is_unoccluded]


class _Canvas:
    """One camera's canvas: static objects are drawn once, and moving objects on a copy."""

    def __init__(self, parallax: float, spectrum: str) -> None:
        self._parallax, self._spectrum = parallax, spectrum

    def get_disparity(self, base_row: Any) -> Any:
        return np.rint((_HOUSE_ROW - base_row) * _DISPARITY_PER_ROW * self._parallax).astype(int)

    def draw_static_objects(
        self,
        background: Sprite,
        static_objects: list[_SceneObject],
        moving_objects: list[_SceneObject],
    ) -> None:
        base_rows = np.arange(HEIGHT, dtype=np.int16).clip(min=_HORIZON_ROW)
        rows = zip(getattr(background, self._spectrum), self.get_disparity(base_rows), strict=True)
        self._static_image = np.stack([np.roll(row, shift, axis=0) for row, shift in rows])
        self._base_rows = np.repeat(base_rows[:, None], WIDTH, axis=1)  # the depth buffer
        self._moving_objects = sorted(moving_objects, key=lambda item: item.base_row)
        for item in static_objects:
            window, is_drawn = self._draw_object(self._static_image, item, 0)
            self._base_rows[window][is_drawn] = item.base_row

    def render_image(self, seconds: float) -> Any:
        canvas = self._static_image.copy()
        for item in self._moving_objects:
            self._draw_object(canvas, item, seconds)
        return canvas

    def get_traffic_boxes(self, seconds: float) -> NDArray[np.float64]:
        """Returns (N, 2, 2): the top left and bottom right pixel of each car and person."""
        boxes = []
        for item in self._moving_objects:
            if not item.elevation:
                x, y, width, height = cv2.boundingRect(item.sprite.mask)
                first = np.add(
                    item.get_position(seconds), (x + self.get_disparity(item.base_row), y)
                )
                boxes.append([first, first + np.array([width - 1, height - 1])])
        return np.array(boxes, float)

    def find_surface(self, xy: Points, seconds: float, later_seconds: float) -> tuple[Any, Any]:
        """Returns the base row of each point's object, and its motion by `later_seconds`."""
        x, y = np.rint(np.nan_to_num(xy)).clip(0, (WIDTH - 1, HEIGHT - 1)).astype(int).T
        base_row, displacement = self._base_rows[y, x], np.zeros(len(xy))
        for item in self._moving_objects:
            (left, top), mask = item.get_position(seconds), item.sprite.mask
            row, column = y - top, x - left - self.get_disparity(item.base_row)
            hit = (row >= 0) & (row < mask.shape[0]) & (column >= 0) & (column < mask.shape[1])
            hit[hit] = mask[row[hit], column[hit]] > 0
            hit &= base_row <= item.base_row
            base_row[hit], displacement[hit] = (
                item.base_row,
                item.get_position(later_seconds)[0] - left,
            )
        return base_row, displacement

    def _draw_object(self, canvas: Any, item: _SceneObject, seconds: float) -> tuple[Any, Any]:
        """Draws with a depth test; returns the window, and the mask of the pixels drawn in it."""
        left, top = item.get_position(seconds)
        left += self.get_disparity(item.base_row)
        height, width = item.sprite.mask.shape
        x0, x1 = (min(max(x, 0), WIDTH) for x in (left, left + width))
        y0, y1 = max(top, 0), top + height
        window, part = np.s_[y0:y1, x0:x1], np.s_[y0 - top :, x0 - left : x1 - left]
        is_drawn = (item.sprite.mask[part] > 0) & (self._base_rows[window] <= item.base_row)
        if is_drawn.size:
            source = getattr(item.sprite, self._spectrum)[part]
            cv2.copyTo(source, is_drawn.view(np.uint8), canvas[window])
        return window, is_drawn


def _make_static_objects(rng: Generator) -> list[_SceneObject]:
    def sample_positions(count: int) -> NDArray[np.float64]:
        return (np.arange(count) + rng.uniform(-0.4, 0.4, count)) * WIDTH / count

    objects = [
        _SceneObject(sprites.make_tower(rng), x, 510, elevation=-62) for x in sample_positions(15)
    ]
    left = -20.0
    while left < WIDTH:
        objects.append(_SceneObject(sprites.make_house(rng), left, _HOUSE_ROW))
        left += objects[-1].sprite.mask.shape[1] + rng.uniform(-4, 36)
    objects += [
        _SceneObject(sprites.make_tree(rng, rng.uniform(110, 170)), x, 628)
        for x in sample_positions(5)
    ]
    objects += [
        _SceneObject(sprites.make_lamp(rng, 300), x + 120, 772) for x in sample_positions(4)
    ]
    return objects + [
        _SceneObject(sprites.make_tree(rng, rng.uniform(280, 360)), x, 866)
        for x in sample_positions(3)
    ]


def _make_moving_objects(rng: Generator) -> list[_SceneObject]:
    def sample_lane_positions(count: int) -> NDArray[np.float64]:
        return (np.arange(count) + rng.uniform(0, 0.5, count)) * (WIDTH + 2 * _WRAP_MARGIN) / count

    objects = [
        _SceneObject(
            sprites.make_cloud(rng), x, _HORIZON_ROW, 6, elevation=int(rng.uniform(210, 300))
        )
        for x in sample_lane_positions(6)
    ]
    objects += [
        _SceneObject(sprites.make_car(rng, 150, faces_right=False), x, 682, -110)
        for x in sample_lane_positions(4)
    ]
    objects += [
        _SceneObject(sprites.make_car(rng, 200, faces_right=True), x, 746, 150)
        for x in sample_lane_positions(3)
    ]
    for base_row, height, speed in [(618, 62, 22), (790, 120, -40), (804, 128, 46)]:
        objects += [
            _SceneObject(sprites.make_person(rng, height), x, base_row, speed)
            for x in sample_lane_positions(4)
        ]
    return objects
