"""Random variables with one value for each sample of a batch."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


class RandomSampler:
    """Values are (B, 1, 1, 1) by default, to broadcast over images and over coordinate grids."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self.batch_size, self.device = batch_size, device

    def sample_uniform(self, low: float, high: float, shape: tuple[int, ...] = (1, 1, 1)) -> Tensor:
        return low + (high - low) * torch.rand(self.batch_size, *shape, device=self.device)

    def sample_log_uniform(self, low: float, high: float) -> Tensor:
        return self.sample_uniform(math.log(low), math.log(high)).exp()

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(self.batch_size, *shape, device=self.device)

    def sample_bernoulli(self, probability: float) -> Tensor:
        return self.sample_uniform(0, 1) < probability

    def sample_vector(self, max_component: float) -> Tensor:
        return self.sample_uniform(-max_component, max_component, (1, 1, 2))

    def sample_smooth_field(self, channels: int, knot_count: int, size: tuple[int, int]) -> Tensor:
        """(B, channels, height, width) in about -1..1, bicubic between random knots."""
        knots = self.sample_uniform(-1, 1, (channels, knot_count, knot_count))
        identity = torch.eye(knot_count, device=self.device)[None, None]
        x_basis, y_basis = (
            F.interpolate(identity, (knot_count, length), mode="bicubic", align_corners=True)[0, 0]
            for length in size
        )
        return y_basis.T @ knots @ x_basis


def make_pixel_grid(width: int, height: int, device: torch.device) -> Tensor:
    """(1, height, width, 2) xy."""
    axes = (torch.arange(length, device=device, dtype=torch.float32) for length in (width, height))
    return stack_xy(*(plane[None] for plane in torch.meshgrid(*axes, indexing="xy")))


def rotate_points(xy: Tensor, angle: Tensor) -> Tensor:
    """Rotate (B, h, w, 2) points about the origin by (B, 1, 1, 1) radians."""
    x, y = xy.unbind(-1)
    cos, sin = angle[..., 0].cos(), angle[..., 0].sin()
    return stack_xy(cos * x - sin * y, sin * x + cos * y)


def stack_xy(x: Tensor, y: Tensor) -> Tensor:
    """Two (B, h, w) planes as (B, h, w, 2), still planar in memory so that sums vectorize."""
    return torch.stack([x, y], dim=1).permute(0, 2, 3, 1)


class AugmentationTransform:
    """A random zoom, rotation and reflection, from offsets in a crop to offsets in its source."""

    def __init__(self, sampler: RandomSampler, max_zoom: float = 1.7) -> None:
        self.zoom = sampler.sample_log_uniform(0.65, max_zoom)
        self.reflection = 1 - 2 * sampler.sample_bernoulli(0.5).float()
        any_angle = sampler.sample_bernoulli(0.3) * sampler.sample_uniform(-math.pi, math.pi)
        self.angle = sampler.sample_uniform(-0.2, 0.2) + any_angle

    def __call__(self, offsets: Tensor) -> Tensor:
        scale = torch.cat([self.zoom * self.reflection, self.zoom], dim=-1)
        return rotate_points(offsets * scale, self.angle)
