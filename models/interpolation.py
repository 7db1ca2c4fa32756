"""Fields from the displacements of a grid of matches. Nothing here is learned."""

import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.models.layers import make_square_offsets

MODE_RADIUS, MODE_SIGMA = 2, 1.2  # cells
MODE_BANDWIDTH = 2.2  # pixels of displacement; a larger difference is a depth step
SMOOTH_FIELD_WEIGHT = 0.04  # of the smooth field, as one more neighbor


def interpolate_displacements(
    displacement: Tensor, weight: Tensor, sigmas: tuple[float, ...]
) -> tuple[list[Tensor], list[Tensor]]:
    """Robust Gaussian interpolation of (B, 2, h, w) values with (B, 1, h, w) weights.

    Each level refines the one before it, which stands where the weights are small.

    Returns:
        For each of `sigmas`, the field and the local mean of the inliers' weights.
    """
    field = (weight * displacement).sum((2, 3), keepdim=True)
    field = field / (weight.sum((2, 3), keepdim=True) + 0.1)
    y, x = (torch.arange(count, device=weight.device) for count in weight.shape[2:])
    y_distance, x_distance = (y - y[:, None]).square(), (x - x[:, None]).square()
    fields, densities = [], []
    for sigma in sigmas:
        residual = displacement - field
        inlier_weight = weight / (1 + residual.square().sum(1, keepdim=True) / 50)
        # Clamped, since denormal numbers are slow.
        rows, columns = (
            (distance * (-0.5 / sigma**2)).clamp(min=-20).softmax(1)
            for distance in (y_distance, x_distance)
        )
        sums = rows @ torch.cat([inlier_weight * residual, inlier_weight], dim=1) @ columns.T
        field = field + sums[:, :2] / (sums[:, 2:] + 0.03 / sigma**2)
        fields.append(field)
        densities.append(sums[:, 2:])
    return fields, densities


def find_local_modes(displacement: Tensor, probability: Tensor, smooth: Tensor) -> Tensor:
    """A field that keeps its depth steps: one mean shift among each cell's neighbors.

    Args:
        displacement: (B, 2, h, w) of each cell's match.
        probability: (B, 1, h, w) that it is right.
        smooth: (B, 2, h, w) the start for a cell whose neighbors do not support its own match.
    """
    distances = make_square_offsets(MODE_RADIUS, displacement.device).square().sum(1)
    kernel = (distances * (-0.5 / MODE_SIGMA**2)).exp()[:, None, None]
    neighbors = stack_squares(displacement, MODE_RADIUS)
    weights = stack_squares(probability.square(), MODE_RADIUS) * kernel

    def weigh_neighbors(center: Tensor) -> Tensor:
        distance = (neighbors - center[:, :, None]).square().sum(1, keepdim=True)
        return weights * (distance * (-0.5 / MODE_BANDWIDTH**2)).clamp(min=-20).exp()

    own, other = weigh_neighbors(displacement), weigh_neighbors(smooth)
    own_odds = 4 * (probability + 0.1) / (1.1 - probability)
    is_supported = own_odds * own.sum(2) > other.sum(2) + SMOOTH_FIELD_WEIGHT
    chosen = other.lerp(own, is_supported[:, :, None].float())
    total = (chosen * neighbors).sum(2) + SMOOTH_FIELD_WEIGHT * smooth
    return total / (chosen.sum(2) + SMOOTH_FIELD_WEIGHT)


def enlarge_field(field: Tensor) -> Tensor:
    """Double the sides of (B, 2, h, w) displacements: bilinearly, except across a depth step."""
    nearest = F.interpolate(field, scale_factor=2.0)
    change = F.interpolate(field, scale_factor=2.0, mode="bilinear") - nearest
    return nearest + change / (1 + change.square().sum(1, keepdim=True).square())


def stack_squares(planes: Tensor, radius: int, step: int = 1, mode: str = "constant") -> Tensor:
    """(B, C, h, w) -> (B, C, (2 * radius + 1) ** 2, h, w): each cell's neighbors, `step` apart."""
    height, width = planes.shape[2:]
    padded = F.pad(planes, [radius * step] * 4, mode)
    return padded.unfold(2, height, step).unfold(3, width, step).flatten(2, 3)
