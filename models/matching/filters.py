"""Which matches lie in the search region. Fixed-shape tensor code, in working pixels."""

import torch
from torch import Tensor

from crossband.geometry import Size
from crossband.models.keypoints import SPACING
from crossband.models.layers import gather_containing_cells
from crossband.models.matching.config import MatchingConfig


def is_in_frame(xy: Tensor, size: Size) -> Tensor:
    x, y = xy.unbind(-1)
    return (x.minimum(y) >= -0.5) & (x <= size[0] - 0.5) & (y <= size[1] - 0.5)


def filter_by_region(
    xy: Tensor,
    displacement: Tensor,
    is_match: Tensor,
    normals: Tensor | None,
    config: MatchingConfig,
) -> Tensor:
    """Narrow the (B, N) `is_match` to a square or, given `normals`, to the epipolar lines."""
    if normals is None:
        return is_match & (displacement.abs().amax(-1) <= config.search_radius)
    normal = gather_containing_cells(normals, xy, SPACING)
    across = (displacement * normal).sum(-1)
    along = (displacement.square().sum(-1) - across.square()).clamp(min=0).sqrt()
    # Time skew on a turning rig displaces the whole pair, so its common offset is allowed.
    deviation = (across - _compute_masked_median(across, is_match)).abs()
    tolerance = config.epipolar_deviations * _compute_masked_median(deviation, is_match)
    is_on_line = deviation <= tolerance.clamp(min=config.epipolar_tolerance)
    is_in_range = (across.abs() <= config.search_radius) & (along <= config.max_parallax)
    return is_match & is_on_line & is_in_range


def _compute_masked_median(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, torch.nan).nanmedian(1, keepdim=True).values
