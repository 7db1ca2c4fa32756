"""The penalty for a match whose displacement has a rival, inside or outside its window.

Repeating structure counts as ambiguous until the rest of the image supports one of its aliases
far more than the others.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.models.layers import ConstantsModule, gather_cells, make_square_offsets
from crossband.models.wide_search import (
    BLOCK,
    WIDE_RADIUS,
    WIDE_SIZE,
    WIDE_STEP,
    NeighborSum,
    WideResult,
    index_wide_displacements,
)

# A displacement outside a block's window is a rival if it has this fraction of the block's
# best cost and, in the whole image, a peak of support that is this fraction of the window's.
RIVAL_FIT, RIVAL_SUPPORT = 0.3, 0.14
UNSEEN_RIVAL_SUPPORT = 0.4  # replaces both where the displacement leaves the thermal image
MAX_PEAK_WIDTH = 3  # displacements; wider support is chance, or the ridge along a straight edge
WINDOW_STEPS = 2  # to each side of a center, which the fine search covers
# Logits. Quadratic in the peak ratio, so that no confidence outweighs a nearly equal peak.
MAX_PEAK_RATIO, PEAK_PENALTY = 0.5, 440.0
AMBIGUITY_PENALTY = 11.0  # logits for each unit of the wide search's ambiguity over 1
# They grow by up to this factor over this range of the peak ratio, since faint tiles can repeat a
# chance correlation that barely passes both tests.
MAX_AMBIGUITY_GAIN, GAIN_PEAK_RATIOS = 1.5, (0.4, 0.5)
# The edge of a pattern can favor the wrong repetition. Such a displacement has rivals outside its
# window too, and little support in the image; the product of the two scales the peak ratio.
# It is not added, since a near object has both too, but no second peak.
MINORITY_WEIGHT = 1.2


class WideRivals(NamedTuple):
    ambiguity: Tensor  # (B, H / BLOCK, W / BLOCK, 1), over 1 where a block has a rival
    support: Tensor  # (B, WIDE_SIZE ** 2) in the whole image, as a fraction of the highest


class WideRivalDetector(ConstantsModule):
    """Finds the rivals outside each block's window. It has no weights.

    The posterior cannot show them, since the votes amplify a chance difference between aliases.
    """

    step_distances: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.sum_neighbors = NeighborSum()
        steps = make_square_offsets(WIDE_RADIUS, torch.device("cpu"))
        step_distances = torch.cdist(steps, steps, torch.inf)
        self.register_buffer("step_distances", step_distances, persistent=False)

    def compute_constants(self, height: int, width: int) -> Tensor:
        """(rows, columns, D): 1 where a displacement takes a block's center out of the image."""
        device, masks = self.step_distances.device, []
        offsets = WIDE_STEP * torch.arange(-WIDE_RADIUS, WIDE_RADIUS + 1, device=device)
        for side in (height, width):
            # From the image's center. A block that the border cuts is half as large.
            half = side // 2
            centers = torch.arange(-half, half, BLOCK, device=device) + BLOCK // 2
            masks.append((centers.clamp(max=half - BLOCK // 4)[:, None] + offsets).abs() > half)
        return (masks[0][:, None, :, None] | masks[1][:, None]).flatten(2).float()

    def forward(self, wide: WideResult, shape: torch.Size) -> WideRivals:
        """`shape`: the images' height and width in pixels."""
        support, fit = wide.support, wide.relative_costs.detach()
        fit = fit if wide.band_prior is None else fit + wide.band_prior
        steps = gather_cells(self.step_distances, index_wide_displacements(wide.centers))
        # Peaks come before the sum, which merges aliases three steps apart into a plateau.
        summed, peaks = self.sum_neighbors(torch.stack([support, _extract_peaks(support)]))
        in_window = (WINDOW_STEPS + 1 - steps).clamp_(0, 1)
        relative_support = peaks / ((summed * in_window).amax(-1, keepdim=True) + 1e-9)
        strength = (fit / RIVAL_FIT).minimum(relative_support / RIVAL_SUPPORT)
        is_unseen = self.compute_constants(*shape)
        strength = strength.maximum(is_unseen * (relative_support / UNSEEN_RIVAL_SUPPORT))
        # One step outside the window, only a maximum is not the flank of a peak inside it.
        is_maximum = (support >= _dilate_support(support)).float()
        is_rival = (steps + (is_maximum - WINDOW_STEPS - 1)).clamp_(0, 1)
        ambiguity = (strength * is_rival).amax(-1, keepdim=True)
        return WideRivals(ambiguity, (summed / summed.amax(-1, keepdim=True)).flatten(1))


def _extract_peaks(support: Tensor) -> Tensor:
    """The top-hat transform of (B, 1, 1, D) support."""
    return support - _dilate_support(-_dilate_support(-support))


def _dilate_support(support: Tensor) -> Tensor:
    square = support.view(-1, 1, WIDE_SIZE, WIDE_SIZE)
    return F.max_pool2d(square, MAX_PEAK_WIDTH, 1, MAX_PEAK_WIDTH // 2).view_as(support)


def compute_rival_penalty(
    wide: WideRivals, peak_ratio: Tensor, blocks: Tensor, channels: Tensor
) -> Tensor:
    """(B, N, 1) logits.

    Args:
        wide: From `WideRivalDetector`.
        peak_ratio: (B, N, 1) from `measure_peak_ratio`, for each point's tile.
        blocks: (B, N, 4) flat indices of the wide search's blocks around each point.
        channels: (B, N, 2) its channels on either side of each point's displacement.
    """
    ambiguity = gather_cells(wide.ambiguity, blocks).mean(2)
    support = wide.support.gather(1, channels.flatten(1).long()).view_as(channels)
    minority = 1 - support.amax(2, keepdim=True)
    ratio = peak_ratio.addcmul(peak_ratio, ambiguity.clamp(max=1) * minority, value=MINORITY_WEIGHT)
    penalty = PEAK_PENALTY * (ratio - MAX_PEAK_RATIO).relu().square()
    low, high = GAIN_PEAK_RATIOS
    gain = 1 + (peak_ratio.clamp(low, high) - low) * ((MAX_AMBIGUITY_GAIN - 1) / (high - low))
    return penalty.maximum(AMBIGUITY_PENALTY * (ambiguity - 1) * gain)


def measure_peak_ratio(costs: Tensor, is_possible: Tensor, radius: int) -> Tensor:
    """(B, h, w, 1): the second highest peak of (B, h, w, D) costs, as a fraction of the highest.

    A peak is a local maximum that `is_possible`, so the ridge along a straight edge is only one.
    The heights are summed over 3x3 tiles: at the edge of a pattern, one repetition wins by chance.
    """
    costs = (costs - costs.mean(-1, keepdim=True)).unflatten(-1, (2 * radius + 1, -1))
    dilated = costs
    for axis in (3, 4):  # the windows are stored cyclically
        dilated = dilated.maximum(dilated.roll(1, axis)).maximum(dilated.roll(-1, axis))
    heights = ((costs * (costs >= dilated)).flatten(3) * is_possible).topk(2).values
    first, second = F.avg_pool2d(heights.permute(0, 3, 1, 2), 3, 1, 1).unbind(1)
    return (second / (first + 1e-3))[..., None]
