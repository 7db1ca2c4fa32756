"""Refines matches along their epipolar lines from the pixels, since range needs sub-pixel accuracy.

The network's estimate is pulled toward its neighbors' depth. It is the prior here, and the
correlation of two small patches is the evidence, so patches that disagree change nothing.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.models.executor import Executor
from crossband.models.keypoints import SPACING
from crossband.models.layers import gather_containing_cells

ROW_COUNT, ROW_STEP = 5, 2  # of a patch, and the pixels between them, across the line
COLUMN_COUNT = 33  # one pixel apart, along the line
MAX_OFFSET = 3  # pixels
# Pixels. A longer step is not taken if it ends this near to where an overlay matches itself.
OVERLAY_TOLERANCE = 1.0
UPSAMPLING = 4  # offsets a pixel at which the posterior is evaluated
EVIDENCE_WEIGHT = 18.0  # of the correlation against the prior; fitted on the simulated rig
MAX_SQUARED_CORRELATION = 0.98
CHUNK_POINTS = 350


def refine_disparities(
    images: tuple[Tensor, Tensor],
    points: tuple[Tensor, Tensor],
    sigma: Tensor,
    is_match: Tensor,
    normals: Tensor,
    overlay_displacements: Tensor,
    executor: Executor,
) -> Tensor:
    """The (B, N, 2) thermal points, with each match moved along its line to the posterior mean.

    Args:
        images: (B, 1, H, W) visible and thermal working images, in any unit.
        points: (B, N, 2) in each of them.
        sigma: (B, N) the matches' standard deviation in pixels.
        is_match: (B, N) which points to refine.
        normals: (B, H / 16, W / 16, 2) unit vectors across the epipolar lines.
        overlay_displacements: (B, H / 16, W / 16, 2), as `WorkingFrame` gives them.
        executor: Schedules the chunks.
    """
    inputs = (*points, gather_containing_cells(normals, points[0], SPACING), sigma)
    compute_steps = partial(_compute_steps, images)
    steps = executor.map_points(compute_steps, CHUNK_POINTS, is_match, *inputs)
    xy, thermal_xy = points
    overlay_xy = xy + gather_containing_cells(overlay_displacements, xy, SPACING)
    length, distance = torch.stack([steps, thermal_xy + steps - overlay_xy]).norm(dim=-1)
    is_attracted = (length > OVERLAY_TOLERANCE) & (distance < OVERLAY_TOLERANCE)
    return thermal_xy + steps * ~is_attracted[..., None]


def _compute_steps(
    images: tuple[Tensor, Tensor], xy: Tensor, thermal_xy: Tensor, normals: Tensor, sigma: Tensor
) -> Tensor:
    tangents = torch.stack([normals[..., 1], -normals[..., 0]], dim=-1)
    axes = tangents, ROW_STEP * normals
    visible = _sample_edges(images[0], xy, axes, COLUMN_COUNT)
    thermal = _sample_edges(images[1], thermal_xy, axes, COLUMN_COUNT + 2 * MAX_OFFSET)
    count = 2 * MAX_OFFSET * UPSAMPLING + 1
    correlation = _correlate_patches(visible, thermal)[:, None]
    correlation = F.interpolate(correlation, (xy.shape[1], count), None, "bicubic", True)[:, 0]
    evidence = (-MAX_SQUARED_CORRELATION * correlation.clamp(0, 1).square()).log1p()
    offsets = torch.linspace(-MAX_OFFSET, MAX_OFFSET, count, device=xy.device)
    logits = -EVIDENCE_WEIGHT * evidence - (offsets / sigma[..., None]).square() / 2
    return (logits.softmax(-1) @ offsets)[..., None] * tangents


def _sample_edges(
    image: Tensor, xy: Tensor, axes: tuple[Tensor, Tensor], column_count: int
) -> Tensor:
    """(B, N, 2 * ROW_COUNT, column_count) edge features, invariant to gain and polarity.

    `axes`: (B, N, 2) the steps between two columns and between two rows.
    """
    x, y = (
        torch.arange(count, device=xy.device) - (count - 1) / 2
        for count in (column_count + 2, ROW_COUNT + 1)
    )
    # (B, N, 2, rows, columns) in `grid_sample`'s coordinates.
    scale = torch.cat([torch.full_like(x[:1], 2 / length) for length in image.shape[:1:-1]])
    center, column_step, row_step = ((scale * each)[..., None, None] for each in (xy + 0.5, *axes))
    grid = (center - 1 + x * column_step) + y[:, None] * row_step
    patches = F.grid_sample(image, grid.flatten(3).mT, "bilinear", "border", align_corners=False)
    patches = patches[:, 0].unflatten(2, grid.shape[3:])
    sums, differences = patches[:, :, 1:] + patches[:, :, :-1], patches.diff(dim=2)
    along = sums[..., 2:] - sums[..., :-2]
    across = (differences[..., 2:] + differences[..., :-2]).add_(differences[..., 1:-1], alpha=2)
    across = across / ROW_STEP
    energy = along.square().addcmul_(across, across)
    weight = along / energy.add_(energy.mean((2, 3), keepdim=True) + 1e-20)
    features = torch.cat([along * weight, across * weight], dim=2)
    # An edge along the line is constant in its row, and says nothing of the offset.
    return features.sub_(features.mean(-1, keepdim=True))


def _correlate_patches(visible: Tensor, thermal: Tensor) -> Tensor:
    """(B, N, 2 * MAX_OFFSET + 1) normalized correlations under a sine window."""
    rows, columns = (
        torch.hann_window(count + 2, periodic=False, device=visible.device)[1:-1].sqrt()
        for count in (ROW_COUNT, COLUMN_COUNT)
    )
    rows = rows.repeat(2)
    weighted = visible * (rows[:, None] * columns)
    # Element (i, j) pairs visible column i with thermal column j, so each diagonal is one offset.
    products = (weighted.mT @ thermal).flatten(2)
    sums = products.unfold(2, 2 * MAX_OFFSET + 1, thermal.shape[3] + 1).sum(2)
    thermal_energy = (rows @ thermal.square()).unfold(2, COLUMN_COUNT, 1) @ columns
    return sums * (thermal_energy * (weighted * visible).sum((2, 3))[..., None] + 1e-12).rsqrt()
