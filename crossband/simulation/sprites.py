"""The objects in the simulated street, each a planar sprite drawn in both spectra.

A material's color and temperature are sampled independently, and some marks show in one spectrum
only, so that neither image can be computed from the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Color = Sequence[float]  # blue, green, red
Polygon = NDArray[np.float64]  # (N, 2) corners

WALL_COLORS = [(96, 112, 176), (150, 196, 222), (196, 204, 208), (160, 150, 120), (120, 156, 196)]
PAINT_COLORS = [(48, 48, 190), (170, 100, 40), (225, 225, 225), (50, 180, 230), (80, 120, 50)]
SLATE, GLASS, TIRE, SKIN = (78, 70, 72), (104, 84, 62), (30, 30, 32), (140, 165, 210)


@dataclass(frozen=True)
class Sprite:
    color: NDArray[np.uint8]  # (H, W, 3)
    temperature: NDArray[np.float32]  # (H, W), degrees Celsius
    mask: NDArray[np.uint8]  # (H, W), 1 where the sprite is

    @classmethod
    def create_empty(cls, width: float, height: float) -> "Sprite":
        shape = int(height), int(width)
        return cls(
            np.zeros((*shape, 3), np.uint8), np.zeros(shape, np.float32), np.zeros(shape, np.uint8)
        )

    def fill_polygon(
        self, polygon: Polygon, color: Color | None, temperature: float | None
    ) -> None:
        """Fills a polygon, given in fractions of the sprite; None leaves a spectrum unchanged."""
        corners = [np.rint(polygon * self.mask.shape[::-1]).astype(np.int32)]
        if color is not None:
            cv2.fillPoly(self.color, corners, tuple(map(float, color)))
        if temperature is not None:
            cv2.fillPoly(self.temperature, corners, (float(temperature),))
        if color is not None and temperature is not None:
            cv2.fillPoly(self.mask, corners, (1,))

    def add_texture(self, rng: Generator, color_noise: float, temperature_noise: float) -> "Sprite":
        """Returns a copy with visible-only texture and uncorrelated temperature variation."""
        shape = self.mask.shape
        light = 1 + color_noise * (
            sample_smooth_noise(rng, shape, 3) + sample_smooth_noise(rng, shape, 40)
        )
        color = np.clip(self.color * light[..., None], 0, 255).astype(np.uint8)
        return Sprite(
            color,
            self.temperature + temperature_noise * sample_smooth_noise(rng, shape, 50),
            self.mask,
        )


def sample_smooth_noise(rng: Generator, shape: tuple[int, ...], scale: int) -> NDArray[np.float32]:
    """Returns noise of about unit variance, correlated over `scale` pixels."""
    coarse = rng.standard_normal((shape[0] // scale + 2, shape[1] // scale + 2), np.float32)
    return np.asarray(cv2.resize(coarse, shape[1::-1], interpolation=cv2.INTER_CUBIC), np.float32)


def make_rectangle(left: float, top: float, width: float, height: float) -> Polygon:
    return np.array([(0, 0), (width, 0), (width, height), (0, height)]) + np.array([left, top])


def make_ellipse(
    x: float, y: float, half_width: float, half_height: float, corners: int = 24
) -> Polygon:
    angle = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    return np.column_stack([x + half_width * np.cos(angle), y + half_height * np.sin(angle)])


def sample_color(rng: Generator, colors: Sequence[Color], spread: float = 0.15) -> Color:
    return list(np.multiply(rng.choice(np.array(colors)), 1 + rng.uniform(-spread, spread)))


def make_cloud(rng: Generator) -> Sprite:
    sprite = Sprite.create_empty(rng.uniform(140, 260), rng.uniform(40, 70))
    for x in np.linspace(0.2, 0.8, 7):
        puff = make_ellipse(
            x, rng.uniform(0.45, 0.6), 0.18, rng.uniform(0.5, 1) * (0.45 - abs(x - 0.5))
        )
        sprite.fill_polygon(puff, sample_color(rng, [(244, 238, 234)], 0.02), 4)
    return sprite.add_texture(rng, 0.005, 0.8)


def make_tower(rng: Generator) -> Sprite:
    sprite = Sprite.create_empty(rng.uniform(50, 110), rng.uniform(190, 370))
    wall, temperature = (
        sample_color(rng, [(190, 170, 152), (176, 164, 160)], 0.1),
        rng.uniform(8, 15),
    )
    sprite.fill_polygon(make_rectangle(0, 0.12, 1, 0.88), wall, temperature)
    sprite.fill_polygon(
        make_rectangle(rng.uniform(0, 0.4), 0, rng.uniform(0.1, 0.6), 0.13), wall, temperature - 2
    )
    for top in np.cumsum(rng.uniform(0.05, 0.1, 10)) + 0.1:
        strip = make_rectangle(rng.uniform(0.08, 0.3), top, rng.uniform(0.3, 0.6), 0.022)
        sprite.fill_polygon(
            strip, np.multiply(wall, 0.78).tolist(), temperature + rng.uniform(-3, 6)
        )
    return sprite.add_texture(rng, 0.01, 0.4)


def make_house(rng: Generator) -> Sprite:
    floors, bays = int(rng.integers(2, 5)), int(rng.integers(2, 5))
    sprite = Sprite.create_empty(bays * rng.uniform(42, 60), (floors + 1) * rng.uniform(50, 64))
    floor_height, wall, temperature = (
        1 / (floors + 1),
        sample_color(rng, WALL_COLORS),
        rng.uniform(13, 22),
    )
    ridge, eaves = rng.uniform(0.1, 0.5), 0.25 * floor_height
    sprite.fill_polygon(
        make_rectangle(rng.uniform(0.2, 0.7), 0, 0.09, floor_height),
        sample_color(rng, WALL_COLORS),
        rng.uniform(16, 36),
    )
    roof = np.array([(0, floor_height), (ridge, eaves), (1 - ridge, eaves), (1, floor_height)])
    sprite.fill_polygon(roof, sample_color(rng, [SLATE, (60, 80, 150)]), rng.uniform(8, 26))
    sprite.fill_polygon(
        make_rectangle(0.02, floor_height, 0.96, 1 - floor_height), wall, temperature
    )
    shadow = np.array(
        [
            (0, floor_height),
            (1, floor_height),
            (1, floor_height * 1.1),
            (0, floor_height + rng.random() / 2),
        ]
    )
    sprite.fill_polygon(shadow, np.multiply(wall, 0.82).tolist(), None)
    door = rng.integers(bays)
    for floor, bay in np.ndindex(floors, bays):
        width, left = rng.uniform(0.36, 0.56) / bays, (bay + rng.uniform(0.2, 0.3)) / bays
        top = (floor + 1.2) * floor_height
        if floor == floors - 1 and bay == door:
            sprite.fill_polygon(
                make_rectangle(left, top, width, floor_height),
                sample_color(rng, PAINT_COLORS),
                temperature + rng.uniform(-6, 8),
            )
        elif rng.random() < 0.88:
            _draw_window(
                sprite,
                rng,
                make_rectangle(left, top, width, floor_height * rng.uniform(0.4, 0.6)),
                temperature,
            )
        else:  # a poster, as warm as its wall
            sprite.fill_polygon(
                make_rectangle(left, top, width, floor_height * 0.5),
                sample_color(rng, PAINT_COLORS),
                None,
            )
    buried_pipe = make_rectangle(rng.uniform(0.1, 0.9), rng.uniform(0.5, 0.7), 0.02, 0.5)
    sprite.fill_polygon(buried_pipe, None, temperature + 4)
    return sprite.add_texture(rng, 0.035, 0.9)


def _draw_window(sprite: Sprite, rng: Generator, frame: Polygon, wall_temperature: float) -> None:
    center = frame.mean(axis=0)
    sprite.fill_polygon(frame, (232, 234, 236), wall_temperature + 1.5)
    pane = center + 0.8 * (frame - center)
    sprite.fill_polygon(
        pane, sample_color(rng, [GLASS], 0.4), wall_temperature + rng.choice([-6, -4, 5, 9])
    )
    if rng.random() < 0.4:  # a blind: glass is opaque to the thermal camera
        sprite.fill_polygon(np.minimum(pane, (1, center[1])), (170, 200, 215), None)


def make_tree(rng: Generator, height: float) -> Sprite:
    sprite = Sprite.create_empty(height * rng.uniform(0.5, 0.7), height)
    trunk = np.array([(0.45, 1), (0.48, 0.4), (0.52, 0.4), (0.55, 1)])
    sprite.fill_polygon(trunk, (44, 62, 84), rng.uniform(19, 24))
    for _ in range(110):
        x, y = (0.5, 0.34) + make_ellipse(0, 0, 0.4, 0.27)[rng.integers(24)] * np.sqrt(rng.random())
        leaves = make_ellipse(x, y, 0.07, 0.045, 9) + rng.normal(0, 0.008, (9, 2))
        sprite.fill_polygon(
            leaves, sample_color(rng, [(58, 128, 76), (52, 142, 112)], 0.35), rng.uniform(11, 17)
        )
    return sprite.add_texture(rng, 0.07, 0.5)


def make_lamp(rng: Generator, height: float) -> Sprite:
    sprite = Sprite.create_empty(height * 0.2, height)
    sprite.fill_polygon(make_rectangle(0.1, 0.01, 0.1, 0.99), SLATE, 9)
    sprite.fill_polygon(make_rectangle(0.1, 0.01, 0.7, 0.015), SLATE, 9)
    sprite.fill_polygon(make_ellipse(0.72, 0.04, 0.24, 0.022), (215, 235, 240), 38)
    sprite.fill_polygon(
        make_ellipse(0.2, rng.uniform(0.3, 0.5), 0.2, 0.04), sample_color(rng, PAINT_COLORS), 5
    )
    return sprite


def make_car(rng: Generator, length: float, faces_right: bool) -> Sprite:
    sprite = Sprite.create_empty(length, length * rng.uniform(0.36, 0.44))
    body_color, temperature, back = (
        sample_color(rng, PAINT_COLORS),
        rng.uniform(10, 22),
        rng.uniform(0.04, 0.24),
    )
    body = [(0, 0.82), (0.01, 0.44), (back, 0.38), (back + 0.1, 0.02), (0.6, 0.02), (0.75, 0.38)]
    windows = [(back + 0.05, 0.38), (back + 0.12, 0.1), (0.58, 0.1), (0.69, 0.38)]
    parts: list[tuple[Polygon, Color | None, float | None]] = [
        (np.array([*body, (0.97, 0.48), (1, 0.82)]), body_color, temperature),
        (np.array(windows), GLASS, temperature - 6),
        (make_rectangle(0.44, 0.08, 0.025, 0.32), body_color, temperature),
        (
            make_rectangle(0.05, 0.55, 0.85, 0.04),
            sample_color(rng, PAINT_COLORS),
            None,
        ),  # a painted stripe
        (make_ellipse(0.86, 0.62, 0.1, 0.13), None, 34),  # the engine
        (make_rectangle(0.95, 0.52, 0.04, 0.09), (200, 245, 250), 30),
    ]
    for axle in (0.2, 0.78):
        parts.append((make_ellipse(axle, 0.79, 0.085, 0.2), TIRE, 31))
        parts.append((make_ellipse(axle, 0.79, 0.045, 0.11), (185, 185, 185), 22))
    for polygon, color, part_temperature in parts:
        sprite.fill_polygon(
            polygon if faces_right else (1, 0) + polygon * (-1, 1), color, part_temperature
        )
    return sprite.add_texture(rng, 0.015, 0.6)


def make_person(rng: Generator, height: float) -> Sprite:
    sprite = Sprite.create_empty(height * 0.4, height)
    coat, trousers, temperature = (
        sample_color(rng, PAINT_COLORS),
        sample_color(rng, [SLATE, GLASS]),
        rng.uniform(25, 30),
    )
    for side in (-1, 1):
        stride, swing = side * rng.uniform(0.15, 0.35), side * rng.uniform(0.3, 0.42)
        leg = [(0.36, 0.5), (0.64, 0.5), (0.58 + stride, 1), (0.42 + stride, 1)]
        arm = [(0.38, 0.18), (0.62, 0.18), (0.56 + swing, 0.52), (0.44 + swing, 0.52)]
        sprite.fill_polygon(np.array(leg), trousers, temperature + 2)
        sprite.fill_polygon(np.array(arm), coat, temperature + 1)
    sprite.fill_polygon(make_ellipse(0.5, 0.36, 0.22, 0.22), coat, temperature)
    sprite.fill_polygon(make_ellipse(0.5, 0.08, 0.15, 0.075), SKIN, 36)
    sprite.fill_polygon(
        make_ellipse(0.5, 0.035, 0.15, 0.035), sample_color(rng, [TIRE, (40, 70, 120)]), 30
    )
    return sprite.add_texture(rng, 0.03, 0.5)


def make_background(rng: Generator, width: int, height: int, skyline: float) -> Sprite:
    """The sky down to `skyline`, then pavement, road and grass."""
    sprite = Sprite.create_empty(width, height)
    horizon_proximity = np.linspace(0, 1 / skyline, height).clip(max=1)[:, None]
    sprite.color[:] = ((214, 150, 92) + horizon_proximity * np.array([28, 76, 120]))[:, None]
    sprite.temperature[:], sprite.mask[:] = -4 + 11 * horizon_proximity, 1
    sprite.fill_polygon(make_rectangle(0, skyline, 1, 1), (160, 168, 172), 17)
    sprite.fill_polygon(make_rectangle(0, 0.635, 1, 0.125), (86, 82, 82), 23)
    sprite.fill_polygon(make_rectangle(0, 0.76, 1, 0.05), (160, 168, 172), 17)
    sprite.fill_polygon(make_rectangle(0, 0.81, 1, 0.2), (66, 132, 88), 12)
    for left in np.cumsum(rng.uniform(0.05, 0.08, 20)) - 0.05:
        sprite.fill_polygon(make_rectangle(left, 0.695, 0.03, 0.005), (228, 230, 230), 20)
    for x, y in rng.uniform((0, 0.645), (1, 0.8), (26, 2)):  # patches and drain covers
        patch = (make_ellipse if rng.random() < 0.5 else make_rectangle)(
            x, y, rng.uniform(0.008, 0.02), 0.006
        )
        sprite.fill_polygon(patch, sample_color(rng, [(100, 100, 104)], 0.5), rng.uniform(14, 30))
    for x, y in rng.uniform((0, 0.82), (1, 1), (150, 2)):  # stones and shrubs
        half_width, half_height = rng.uniform(0.004, 0.011, 2)
        stone = make_ellipse(x, y, half_width, half_height, 7) + rng.normal(0, 0.0012, (7, 2))
        sprite.fill_polygon(
            stone, sample_color(rng, [(150, 158, 165), (44, 96, 56)], 0.3), rng.uniform(8, 22)
        )
    ground = np.s_[int(skyline * height) :]
    textured = Sprite(
        sprite.color[ground], sprite.temperature[ground], sprite.mask[ground]
    ).add_texture(rng, 0.05, 0.7)
    sprite.color[ground], sprite.temperature[ground] = textured.color, textured.temperature
    return sprite
