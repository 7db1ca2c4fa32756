"""Synthetic content that invites confident wrong matches: repeating structure and overlays."""

import math
import random
import string
from functools import lru_cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.training.data.appearance import blur_images
from crossband.training.data.misalignment import Misalignment, RandomShapes
from crossband.training.data.sampling import RandomSampler, make_pixel_grid, rotate_points

TEMPLATE_COUNT = 256
_CHARACTERS = 4 * string.digits + 2 * string.ascii_uppercase + string.ascii_lowercase + "  :-./" * 4


class PeriodicPattern:
    """A region of some scenes that repeats: tiles of the scene itself, or a drawn lattice."""

    def __init__(self, sampler: RandomSampler, size: int, is_present: Tensor) -> None:
        uniform, bernoulli = sampler.sample_uniform, sampler.sample_bernoulli
        self._is_present, self._is_drawn = is_present, bernoulli(0.6)
        self._region = RandomShapes(sampler, (size, size), 1, size * uniform(0.2, 0.8))
        self._is_on_foreground, self._is_rectangular = bernoulli(0.2), bernoulli(0.5)
        self._half_extent = size * uniform(0.25, 0.8, (1, 1, 2))
        aspect = torch.where(bernoulli(0.5), 1, sampler.sample_log_uniform(0.6, 1.6))
        period = sampler.sample_log_uniform(6, 128).maximum(sampler.sample_log_uniform(3, 128))
        self._period = period * torch.cat([aspect, 1 / aspect], dim=-1)
        self._angle = bernoulli(0.5) * uniform(0, math.pi)
        self._origin = size * uniform(0.2, 0.8, (1, 1, 2))
        self._kind = uniform(0, 1)  # windows, a checkerboard or stripes
        self._is_checkered = (self._kind > 0.55) & (self._kind < 0.85)
        self._duty = torch.where(self._is_checkered, 0.5, uniform(0.15, 0.85, (1, 1, 2)))
        self._edge_width = torch.where(bernoulli(0.2), self._period * uniform(0.1, 0.5), 1)
        visible_levels, thermal_levels = (uniform(0, 1, (1, 1, 2)) for _ in range(2))
        self._levels = torch.cat([visible_levels] * 3 + [thermal_levels], dim=1)
        self._opacity = uniform(0.5, 2).clamp(max=1)

    def render_points(self, xy: Tensor, truth: Misalignment) -> tuple[Tensor, Tensor, Tensor]:
        """For (B, h, w, 2) visible points: where to sample the scene, and what to draw over it.

        Returns:
            The wrapped points, the lattice's (B, 4, h, w) colors, and its (B, 1, h, w) opacity.
        """
        lattice_xy = rotate_points(xy - self._origin, self._angle)
        is_inside = torch.where(
            self._is_rectangular,
            (lattice_xy.abs() - self._half_extent).amax(-1, keepdim=True) < 0,
            self._region.compute_signed_distance(xy) > 0,
        )
        is_inside = torch.where(self._is_on_foreground, truth.is_foreground(xy), is_inside)
        is_inside = is_inside & self._is_present
        phase = lattice_xy % self._period
        wrapped = torch.where(is_inside & ~self._is_drawn, self._origin + phase, xy)
        distance = self._duty * self._period / 2 - (phase - self._period / 2).abs()
        x, y = (distance / self._edge_width + 0.5).clamp(0, 1)[:, None].unbind(-1)
        lattice = torch.where(self._kind < 0.55, x * y, x)
        lattice = torch.where(self._is_checkered, x + y - 2 * x * y, lattice)
        colors = self._levels[..., :1].lerp(self._levels[..., 1:], lattice)
        return wrapped, colors, (is_inside & self._is_drawn).permute(0, 3, 1, 2) * self._opacity


def add_overlay(
    visible: Tensor, thermal: Tensor, templates: Tensor, is_present: Tensor, sampler: RandomSampler
) -> tuple[Tensor, Tensor]:
    """Burn one template into both (B, 1, S, S) images, as two cameras of one make do.

    The calibration warps the visible camera's copy, so its position and scale differ a little.
    """
    uniform, bernoulli, size = sampler.sample_uniform, sampler.sample_bernoulli, visible.shape[3]
    index = torch.randint(len(templates), (sampler.batch_size,), device=sampler.device)
    template = templates[index].float() / 255
    centered = make_pixel_grid(size, size, sampler.device) - (size - 1) / 2
    warp = bernoulli(0.5) * sampler.sample_log_uniform(0.05, 1)
    warped = rotate_points(centered, warp * uniform(-0.06, 0.06)) * (1 + warp * uniform(-0.1, 0.1))
    warped = warped + bernoulli(0.5) * sampler.sample_vector(1) * sampler.sample_log_uniform(1, 60)
    zoom = torch.where(bernoulli(0.6), 1, sampler.sample_log_uniform(0.45, 1.2))
    common_blur = bernoulli(0.3) * uniform(0, 1.4)
    opacity, has_outline = uniform(0.3, 2.5).clamp(max=1), bernoulli(0.25)
    common_level = uniform(-0.8, 3).clamp(0, 1)

    def draw_template(image: Tensor, xy: Tensor) -> Tensor:
        masks = F.grid_sample(template, xy * zoom * (2 / size), align_corners=False)
        level = torch.where(bernoulli(0.8), common_level, uniform(0, 1))
        alpha = torch.where(has_outline, masks[:, 1:], masks[:, :1])
        ink = masks[:, :1] * level + (alpha - masks[:, :1]) * (1 - level)
        sigma = 0.2 + common_blur + bernoulli(0.3) * uniform(0, 0.6)
        weight = opacity * (is_present & bernoulli(0.93))
        return image + weight * (blur_images(ink, sigma) - image * blur_images(alpha, sigma))

    return draw_template(visible, warped), draw_template(thermal, centered.expand_as(warped))


@torch.compiler.disable
@lru_cache(maxsize=1)
def create_overlay_templates(size: int, device: torch.device) -> Tensor:
    """(TEMPLATE_COUNT, 2, size, size) uint8 masks: the strokes, and their outline or backing."""
    rng, templates = random.Random(0), []
    for _ in range(TEMPLATE_COUNT):
        strokes = np.zeros((size, size), np.uint8)
        for _ in range(rng.randint(1, 2 + size // 80)):
            rng.choice([_draw_text, _draw_text, _draw_stroke_glyphs, _draw_graphic, _draw_graphic])(
                strokes, rng
            )
        outline = cv2.dilate(strokes, np.ones((rng.choice([3, 3, 5, 5, 15]),) * 2, np.uint8))
        templates.append(np.stack([strokes, outline]))
    return torch.from_numpy(np.stack(templates)).to(device)


def _draw_text(mask: np.ndarray, rng: random.Random) -> None:
    font, scale = rng.randrange(5), math.exp(rng.uniform(-1.0, 0.6))
    thickness, line_type = rng.randint(1, 1 + round(2 * scale)), rng.choice([8, cv2.LINE_AA])
    x, y = rng.randrange(-40, len(mask) - 40), rng.randrange(len(mask))
    for line in range(rng.choice([1, 1, 1, 2, 4])):
        text = "".join(rng.choices(_CHARACTERS, k=rng.randint(3, 28)))
        origin = x, y + round(36 * scale * line)
        cv2.putText(mask, text, origin, font, scale, (255,), thickness, line_type)


def _draw_stroke_glyphs(mask: np.ndarray, rng: random.Random) -> None:
    """A line of random glyphs on a 3x3 lattice, like a segment display or a stroke font."""
    height, thickness = rng.randint(8, 36), rng.choice([1, 1, 2, 2, 3])
    x, y = rng.randrange(-40, len(mask) - 40), rng.randrange(len(mask))
    for index in range(rng.randint(3, 24)):
        vertices = np.array(
            [(rng.randrange(3) / 4 + 0.8 * index, rng.randrange(3) / 2) for _ in range(5)]
        )
        cv2.polylines(
            mask, [np.add(vertices * height, (x, y)).astype(np.int32)], False, (255,), thickness
        )


def _draw_graphic(mask: np.ndarray, rng: random.Random) -> None:
    """A reticle, a box, a circle, a ruler or a logo."""
    x, y = rng.randrange(len(mask)), rng.randrange(len(mask))
    radius, thickness = round(math.exp(rng.uniform(2, 4.6))), rng.choice([1, 1, 2, 2, 3, 4])
    kinds = rng.sample(["marker", "marker", "box", "circle", "ruler", "logo"], rng.randint(1, 2))
    if "marker" in kinds:
        marker = rng.choice([cv2.MARKER_CROSS] * 6 + [*range(7)])
        cv2.drawMarker(mask, (x, y), (255,), marker, 2 * radius, thickness)
    if "box" in kinds:
        dx, dy = (round(rng.uniform(0.2, 1.2) * radius) for _ in range(2))
        cv2.rectangle(mask, (x - dx, y - dy), (x + dx, y + dy), (255,), thickness)
    if "circle" in kinds:
        cv2.circle(
            mask, (x, y), round(radius * rng.uniform(0.3, 1)), (255,), thickness, cv2.LINE_AA
        )
    if "ruler" in kinds:
        for tick_y in range(y - radius, y + radius, rng.randint(6, 24)):
            cv2.line(mask, (x, tick_y), (x + rng.choice([6, 14]), tick_y), (255,), thickness)
    if "logo" in kinds:
        corners = [(x + rng.randint(-18, 18), y + rng.randint(-18, 18)) for _ in range(6)]
        cv2.fillPoly(mask, [np.array(corners, np.int32)], (255,), cv2.LINE_AA)
