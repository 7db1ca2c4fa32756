"""Random displacement fields between the two images, with exact ground truth."""

import math

import torch
from torch import Tensor

from crossband.training.data.sampling import RandomSampler, make_pixel_grid, rotate_points

OCCLUDED_ERROR = 1e3  # pixels; the error of a match that has no true correspondence
NEAR_OFFSET, FAR_OFFSET = 22, 104  # pixels; inside the default search region, and the widest
LARGE_STEP = 60  # pixels added to the range of a near object's parallax
MAX_SLANT = 0.25  # pixels of parallax for each pixel along a receding surface


class RandomShapes:
    """Superellipses, from poles to vehicles, in each image of a batch."""

    def __init__(
        self,
        sampler: RandomSampler,
        size: tuple[int, int],
        count: int,
        radius: Tensor,
        elongation: Tensor | float = 1,
    ) -> None:
        self.shapes = []
        for _ in range(count):
            center = torch.cat([sampler.sample_uniform(0, length) for length in size], dim=-1)
            aspect = elongation * sampler.sample_log_uniform(1, 2.2)
            radii = radius * sampler.sample_log_uniform(0.6, 1.4)
            radii = radii * torch.cat([aspect, 1 / aspect], dim=-1)
            angle, exponent = sampler.sample_uniform(0, math.pi), sampler.sample_log_uniform(1.5, 6)
            self.shapes.append((center, radii, angle, exponent))

    def compute_signed_distance(self, xy: Tensor) -> Tensor:
        """Approximate pixels (B, h, w, 1) by which (B, h, w, 2) points lie inside a shape."""
        distances = []
        for center, radii, angle, exponent in self.shapes:
            normalized = (rotate_points(xy - center, angle) / radii).abs()
            x, y = _compute_power(normalized, exponent).split(1, dim=-1)
            distances.append((1 - _compute_power(x + y, 1 / exponent)) * radii[..., 1:])
        return torch.stack(distances).amax(0)


class Misalignment:
    """Drift, calibration error, smooth parallax, foreground objects and occlusions.

    Attributes:
        visible_xy: (B, h, w, 2) the visible point that each thermal pixel shows.
        foreground: (B, h, w, 1) whether each thermal pixel shows a foreground object.
        occlusion: (B, h, w, 1) in 0..1, the opacity of an unrelated image over each.
    """

    def __init__(
        self,
        sampler: RandomSampler,
        size: tuple[int, int],
        unrelated_probability: float,
        is_far: Tensor | bool = False,
        has_large_step: Tensor | bool = False,
        normal: Tensor | None = None,
        is_isolated: Tensor | None = None,
        is_slanted: Tensor | None = None,
        elongation: Tensor | float = 1,
    ) -> None:
        """`is_far` and `has_large_step` select the samples whose offset or depth step is large.

        `normal`: (B, 1, 1, 2), a unit vector across each sample's epipolar lines, or zero.
        `is_isolated` selects the samples in which all but one region is occluded.
        `is_slanted` selects those with a receding surface, such as the ground.
        `elongation` lengthens and narrows the foreground objects.
        """
        pixels, length = make_pixel_grid(*size, sampler.device), max(size)
        centered = pixels - pixels.mean((1, 2), keepdim=True)
        strength = sampler.sample_uniform(0, 1) * (0.15 + 0.85 * sampler.sample_bernoulli(0.4))
        strength = strength * min(320 / length, 1)
        similarity = rotate_points(centered, strength * sampler.sample_uniform(-0.16, 0.16))
        similarity = similarity * (1 + strength * sampler.sample_uniform(-0.16, 0.16))
        max_offset = NEAR_OFFSET + is_far * (FAR_OFFSET - NEAR_OFFSET)
        offset = max_offset * sampler.sample_vector(1) * sampler.sample_uniform(0.2, 1)
        parallax = sampler.sample_smooth_field(2, 2 + length // 160, size).permute(0, 2, 3, 1)
        self._background = (
            similarity - centered + offset + sampler.sample_uniform(0.5, 6) * parallax
        )

        if is_slanted is not None:
            self._background = self._background + is_slanted * _sample_slant(sampler, centered)

        step_length = sampler.sample_log_uniform(5, NEAR_OFFSET) + LARGE_STEP * has_large_step
        self._step = sampler.sample_vector(1) * step_length
        if normal is not None:
            across = (self._background * normal).sum(-1, keepdim=True)
            self._background = self._background - (across - 2 * (across / 12).tanh()) * normal
            self._step = self._step - (self._step * normal).sum(-1, keepdim=True) * normal
        radius = sampler.sample_log_uniform(26, 90) + 25 * has_large_step
        self._objects = RandomShapes(sampler, size, length // 192 + 1, radius, elongation)
        self._has_objects = sampler.sample_bernoulli(0.65) | has_large_step
        self.foreground = self.is_foreground(pixels + self._background + self._step)
        self.visible_xy = pixels + self._background + self.foreground * self._step

        radius = sampler.sample_log_uniform(0.1, 0.4) * min(size)
        self._region = RandomShapes(sampler, size, 1, radius)
        self._edge_width = sampler.sample_log_uniform(0.5, 6)
        self.is_unrelated = sampler.sample_bernoulli(unrelated_probability)
        occlusion = sampler.sample_bernoulli(0.5) * self.compute_region_mask(pixels)
        if is_isolated is not None:
            outside = 1 - self.compute_region_mask(self.visible_xy)
            occlusion = torch.where(is_isolated, outside, occlusion)
        self.occlusion = torch.where(self.is_unrelated, 1, occlusion)

    def compute_region_mask(self, xy: Tensor) -> Tensor:
        """(B, h, w, 1) in 0..1: the occluded region or, in an isolated sample, the shared one."""
        return (self._region.compute_signed_distance(xy) / self._edge_width).sigmoid()

    def is_foreground(self, visible_xy: Tensor) -> Tensor:
        return self._has_objects & (self._objects.compute_signed_distance(visible_xy) > 0)

    def compute_displacement(self, visible_xy: Tensor) -> Tensor:
        """(B, N, 2) from visible points to their thermal positions, occluded or not."""
        step = (self.is_foreground(visible_xy[:, None]) * self._step)[:, 0]
        displacement = -step
        for _ in range(5):  # fixed-point iteration; the background field is smooth
            displacement = -step - sample_nearest(self._background, visible_xy + displacement)
        return displacement

    def compute_error(
        self, visible_xy: Tensor, displacement: Tensor, max_occlusion: float = 0.6
    ) -> Tensor:
        """(B, N) pixels between each visible point and the one that its thermal match shows."""
        thermal_xy = visible_xy + displacement
        shown_xy = sample_nearest(self.visible_xy, thermal_xy) + thermal_xy - thermal_xy.round()
        height, width = self.occlusion.shape[1:3]
        x, y = thermal_xy.round().unbind(-1)
        is_outside = (x < 0) | (x >= width) | (y < 0) | (y >= height)
        is_occluded = sample_nearest(self.occlusion, thermal_xy)[..., 0] > max_occlusion
        error = (shown_xy - visible_xy).norm(dim=-1)
        return torch.where(is_outside | is_occluded, OCCLUDED_ERROR, error)


def _sample_slant(sampler: RandomSampler, centered: Tensor) -> Tensor:
    """(B, h, w, 2) parallax that grows with the distance beyond a horizon."""
    angle, length = sampler.sample_uniform(0, 2 * math.pi), centered.shape[2]
    horizon = sampler.sample_uniform(-0.5, 0.2) * length
    distance = (rotate_points(centered, angle)[..., :1] - horizon).relu()
    distance = distance - distance.mean((1, 2), keepdim=True)
    return distance * sampler.sample_vector(MAX_SLANT) * sampler.sample_uniform(0.3, 1)


def sample_nearest(field: Tensor, xy: Tensor) -> Tensor:
    """(B, N, C) values of a (B, h, w, C) field at the pixels nearest to (B, N, 2) points."""
    batch_size, height, width, _ = field.shape
    x, y = xy.round().long().unbind(-1)
    images = torch.arange(batch_size, device=xy.device)[:, None]
    return field[images, y.clamp(0, height - 1), x.clamp(0, width - 1)]


def _compute_power(base: Tensor, exponent: Tensor) -> Tensor:
    return base.log().mul_(exponent).exp_()  # `**` is slow with a tensor exponent
